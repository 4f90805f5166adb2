"""`make soak`: five mock engines on one server whose tiers are all full, under a seeded schedule of faults."""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from faults import EARLY_FAULTS, FAULTS
from pacing import use_only
from shape import FULL_SIZE, FULL_SIZE_MINUTES, SMALL, TIERS
from verdict import coverage, growth, judge, unmet
from world import World

import kvplug

EARLY_SHARE = 0.15
RESTS, MIN_RESTS_IN_SECOND_HALF = 24, 4
MAX_OVERTIME_MINUTES = 1.5


def schedule(rng, progress):
    """Every kind in turn, and then again and again in a new order. `progress` gives the share of the run's time."""
    yield from FAULTS
    while True:
        for name in rng.sample(list(FAULTS), len(FAULTS)):
            if name not in EARLY_FAULTS or progress() < EARLY_SHARE:
                yield name


def print_rest(world, progress, is_second_half):
    requests, cores = world.total("requests"), world.pacer.mean_cores
    print(f"{progress:4.0%} at rest, no hold is left; {requests:,} requests so far, on {cores:.2f} cores")
    for process, samples in world.usage.items():
        print(f"       {process}: {samples[-1]}", flush=True)
    if is_second_half:
        for text in unmet([*coverage(world), *growth(world)]):
            print(f"       not met yet: {text}", flush=True)


def run(world, minutes, seed):
    world.await_hits()
    began, counts, slowest = time.monotonic(), Counter(), 0
    rested_at, is_second_half = 0, False

    def progress():
        return (time.monotonic() - began) / (60 * minutes)

    for name in schedule(random.Random(seed), progress):
        rng, lengths = random.Random(f"{seed} {name} {counts[name]}"), world.shape.fault_seconds
        seconds = lengths[0] if name.startswith("stall") and not counts[name] else rng.choice(lengths)
        with FAULTS[name](world, rng):
            world.pacer.is_fault_on = True
            world.watch(seconds)
            world.pacer.is_fault_on = False
        waited = world.await_hits()
        counts[name], slowest = counts[name] + 1, max(slowest, waited)
        world.watch(world.shape.seconds_between_faults)
        world.note_how_full()
        print(f"{progress():4.0%} {name}, {seconds:g} s: hits came back after {waited:.1f} s", flush=True)
        # The server's tables grow with the tiers, and with what the first faults leave in them.
        is_warm = len(counts) > len(FAULTS) / 2 and (all(map(world.evictions.get, TIERS)) or progress() >= 1)
        if progress() >= 0.5 and is_warm and not is_second_half:
            is_second_half = True
            world.usage.clear()
        minutes_between_rests = max(minutes / RESTS, 0.1 if is_second_half else 0.5)
        if progress() >= rested_at + minutes_between_rests / minutes:
            world.rest()
            rested_at = progress()
            print_rest(world, rested_at, is_second_half)
            has_samples = is_second_half and len(world.usage["server"]) >= MIN_RESTS_IN_SECOND_HALF
            # Chance decides when a lower tier first gives an engine a hit, so a run may go on for that.
            is_covered = not unmet(coverage(world)) or rested_at > 1 + MAX_OVERTIME_MINUTES / minutes
            if rested_at >= 1 and has_samples and is_covered and len(counts) == len(FAULTS):
                break
    print(f"{counts.total()} faults in {minutes * progress():.1f} minutes: {dict(counts)}.")
    print(f"After each, every tier and every engine had hits again within {slowest:.1f} s.")


def main(minutes, seed, cores, server_log):
    print("The soak runs", kvplug.__file__, flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    use_only(cores)
    server_log.parent.mkdir(parents=True, exist_ok=True)
    server_log.write_text("")
    with ExitStack() as cleanup:
        shape = FULL_SIZE if minutes >= FULL_SIZE_MINUTES else SMALL
        world = World(shape, cores, server_log, random.Random(seed), cleanup)
        run(world, minutes, seed)
        has_passed = judge(world)
    sys.exit(0 if has_passed else "The soak has failed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--minutes", type=float, default=60, help=f"a run of less than {FULL_SIZE_MINUTES} has smaller tiers"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cores", type=float, default=os.cpu_count(), help="the CPU time to use, on average")
    parser.add_argument("--server-log", type=Path, default=Path("build/soak-server.log"), help="where the server logs")
    main(**vars(parser.parse_args()))
