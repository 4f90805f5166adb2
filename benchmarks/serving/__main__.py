"""Runs `vllm bench serve` against kvplug and its rivals, and checks kvplug's targets."""

import argparse
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

from benchmarks.targets import exit_status

from .engine import ON_GPU
from .fleet import Fleet
from .plot import plot
from .report import report
from .results import Results
from .sides import SIDES, KVPlugFlagOnly, KVPlugSegments
from .verdict import check_targets
from .workloads import WORKLOADS, Documents, FirstToken

ROOT = Path(__file__).parents[2]
DEFAULT_SIDES = ["none", "limit", "kvplug", "kvplug-flag-only", "segments", "lmcache", "mooncake"]
GPU_SIDES = ["lmcache-server-copies", "offloading"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/serving/run", description=__doc__)
    sides = DEFAULT_SIDES + GPU_SIDES if ON_GPU else DEFAULT_SIDES
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=sides, help="default: %(default)s")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    parser.add_argument("--rounds", type=int, help="for every workload, in place of its own number")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build/serving", help="the folder for results.json, serving.png and the logs"
    )
    parser.add_argument("--redraw", action="store_true", help="measure nothing: report and plot the folder's results")
    parser.add_argument("--plot", type=Path, help="where the plot goes, such as docs/serving.png")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 2:
        parser.error("a spread takes at least two rounds")
    return arguments


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'a CPU'}" + (" and a GPU" * ON_GPU)


def measure_all(arguments: argparse.Namespace, results_path: Path) -> None:
    # These import vLLM, which takes long.
    from .client import Client
    from .measure import Measurement

    logs = results_path.with_name("logs")
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    began, results, client, fleet = time.monotonic(), Results(describe_machine()), Client(logs), Fleet(logs)
    try:
        for workload in (each for each in WORKLOADS.values() if each.name in arguments.workloads):
            print(f"[{time.monotonic() - began:3.0f} s] {workload.title}", flush=True)
            sides = [side for side in SIDES.values() if side.name in arguments.sides]
            if not isinstance(workload, Documents):
                sides = [side for side in sides if side is not KVPlugSegments]
            if not isinstance(workload, FirstToken):  # elsewhere the load is too small a part to tell the two apart
                sides = [side for side in sides if side is not KVPlugFlagOnly]
            fleet.arrange(sides, with_disk=workload.uses_disk)
            measurement = Measurement(fleet, client, workload)
            measurement.take(arguments.rounds or workload.rounds)
            for side in sides:
                measurement.results[side.name].failure = fleet.failures.get(side.name)
            results.workloads[workload.name] = {side.name: measurement.results[side.name] for side in sides}
            results.seconds = time.monotonic() - began
            results.save(results_path)
            # A side that did start may well succeed in the next workload.
            fleet.forgive({name for name, result in measurement.results.items() if result.version})
    finally:
        fleet.close()


def main() -> int:
    arguments = parse_arguments()
    results_path = arguments.out.resolve() / "results.json"
    if not arguments.redraw:
        # The engines have sessions of their own, so they end only if this process ends them.
        for number in signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, signal.default_int_handler)
        measure_all(arguments, results_path)
    results = Results.load(results_path)
    report(results)
    check_targets(results)
    picture = arguments.plot or results_path.with_name("serving.png")
    if plot(results, picture):
        print(f"\nThe plot is {picture}")
    print(f"The figures are in {results_path}")
    return exit_status()


if __name__ == "__main__":
    sys.exit(main())
