"""Checks kvplug's targets. A target is checked when the run had the workload and the sides that it needs."""

import math

from benchmarks.targets import check

from .figures import added_cpu_percent, added_ms, share_of_added_time, times_the_limit
from .problems import problems
from .results import Results, SideResult
from .sides import SIDES, KVPlug, Limit, Side
from .workloads import WORKLOADS, CpuTime, FirstToken


def check_targets(results: Results) -> None:
    print("\n## Targets\n")
    first_token, cpu_time = (results.workloads.get(each.name, {}) for each in (FirstToken, CpuTime))
    if {KVPlug.name, Limit.name} <= first_token.keys():
        _check_first_token(first_token)
    else:
        print(f"Not checked: the first token, which takes {FirstToken.name} with the sides limit and kvplug")
    if {KVPlug.name, Side.name} <= cpu_time.keys():
        ours = cpu_time[KVPlug.name]
        most = added_cpu_percent(ours).high if ours.rounds else math.nan
        check("% of CPU time that kvplug adds with nothing to reuse, at the top of its 95% interval", most, at_most=2)
    else:
        print(f"Not checked: the CPU time, which takes {CpuTime.name} with the sides none and kvplug")
    # A rival's problems are reported beside its figures, but are no fault of kvplug's.
    found = [
        problem
        for workload, sides in results.workloads.items()
        for name in sides
        if not SIDES[name].is_rival
        for problem in problems(WORKLOADS[workload], name, sides)
    ]
    check("failures, wrong answers and missed hits, the rivals' aside", len(found), at_most=0)


def _check_first_token(sides: dict[str, SideResult]) -> None:
    ours, limit = sides[KVPlug.name], sides[Limit.name]
    both_ran = bool(ours.rounds and limit.rounds)
    ratio = times_the_limit(ours, limit).value if both_ran else math.nan
    check("first token after a kvplug hit, as a multiple of that after a hit in vLLM's own cache", ratio, at_most=1.1)

    rivals = [name for name in sides if SIDES[name].is_rival]
    if not rivals:
        print("Not checked: what kvplug adds against the best rival, which takes a rival's side")
        return
    # A rival that misses is slow for another reason than its loads, and would be too easy to beat.
    added = {name: added_ms(sides[name], limit).value for name in rivals if both_ran and _usually_hit(sides[name])}
    # Every rival must count, since the one that is missing may be the best.
    check("rivals that ran and hit", len(added), at_least=len(rivals))
    if not added:
        return
    best = min(added, key=added.__getitem__)
    share = share_of_added_time(ours, sides[best], limit)
    print(f"kvplug adds {share.show('.2f')} of what the best rival, {SIDES[best].label}, adds to the first token")
    # The top of the interval, since a noisy run could meet the target by chance.
    check("that share, at the top of its 95% interval", share.high, at_most=1 / 3)


def _usually_hit(side: SideResult) -> bool:
    """A few misses hardly move its median."""
    hits = sum(each.tokens.loaded >= FirstToken.min_loaded_tokens for each in side.rounds)
    return hits > 0.75 * len(side.rounds)
