"""Prints a table for each workload, in Markdown."""

from statistics import fmean, median

from .figures import added_cpu_percent, added_ms, first_token_ms, times_the_limit
from .problems import compare_answers, problems
from .results import Results, SideResult
from .sides import SIDES, Limit, Side
from .workloads import WORKLOADS, CpuTime, FirstToken, Workload


def report(results: Results) -> None:
    print(f"\nOn {results.machine}, in {results.seconds / 60:.1f} minutes.")
    for name, sides in results.workloads.items():
        workload = WORKLOADS[name]
        print(f"\n## {workload.title}\n")
        _print_table([_row(workload, side, sides) for side in sides if sides[side].rounds])
        for side in sides:
            for problem in problems(workload, side, sides):
                print(f"\n{SIDES[side].label}: {problem}")
        if isinstance(workload, CpuTime) and Limit.name in sides:
            print(f'\n"{Limit.label}" has no connector either, so its row shows the error of the method.')


def _row(workload: Workload, name: str, sides: dict[str, SideResult]) -> dict[str, str]:
    result = sides[name]
    rounds = result.rounds
    row = {"Side": SIDES[name].label, "vLLM": result.version, "Rounds": str(len(rounds))}
    if isinstance(workload, CpuTime):
        row["CPU ms a request"] = f"{1000 * fmean(each.cpu_seconds for each in rounds):.0f}"
        row["% added (95% interval)"] = added_cpu_percent(result).show("+.2f")
    else:
        times = first_token_ms(result)
        row["First token, ms (range)"] = f"{median(times):,.0f} ({min(times):,.0f} to {max(times):,.0f})"
        limit = sides.get(Limit.name)
        if isinstance(workload, FirstToken) and limit and limit.rounds:
            is_compared = SIDES[name].has_connector
            row["Times the limit (95% interval)"] = times_the_limit(result, limit).show(".3f") * is_compared
            row["ms added (95% interval)"] = added_ms(result, limit).show(".1f") * is_compared
        else:
            row["Requests a second"] = f"{median(len(each.answers) / each.seconds for each in rounds):.2f}"
    row["Tokens computed"] = f"{fmean(each.tokens.computed for each in rounds):,.0f}"
    row["From own cache"] = f"{fmean(each.tokens.own_cache for each in rounds):,.0f}"
    row["Loaded"] = f"{fmean(each.tokens.loaded for each in rounds):,.0f}"
    if workload.uses_disk:
        row["MB from disk"] = f"{fmean(each.bytes_read_from_disk for each in rounds) / 1e6:.0f}"
    same = compare_answers(workload, name, sides)
    row["Same answers"] = "" if name == Side.name else f"{sum(same)} of {len(same)}" if same else "not checked"
    return row


def _print_table(rows: list[dict[str, str]]) -> None:
    if not rows:
        return
    widths = {column: max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]}
    heading, rule = {column: column for column in widths}, {column: "-" * width for column, width in widths.items()}
    for row in heading, rule, *rows:
        print("| " + " | ".join(row[column].ljust(width) for column, width in widths.items()) + " |")
