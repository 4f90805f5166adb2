"""Benchmarks report ratios to a floor that is measured in the same run, since machines differ and drift."""

import statistics
import sys
import time
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))

import targets

ROWS = []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A benchmark that misses a target fails, once it has given all its figures."""
    earlier = len(targets.RESULTS)
    try:
        result = yield
    finally:
        checked = targets.RESULTS[earlier:]
        ROWS.extend(f"{item.name}: {line}" for line, _ in checked)
    if missed := [line for line, met in checked if not met]:
        pytest.fail("\n".join(missed), pytrace=False)
    return result


@pytest.fixture
def report(request, benchmark):
    def report(text, **figures):
        benchmark.extra_info.update(figures)
        ROWS.append(f"{request.node.name}: {text.format(**figures)}")

    return report


@pytest.fixture
def against_floor(benchmark, report):
    """Times `work` and `floor` in alternate rounds, and reports their medians.

    The figure is a ratio of speeds if `nbytes` is given, and otherwise of times. `at_least` or `at_most` is its target.
    """

    def measure(work, floor, *, floor_name, rounds=25, nbytes=None, between=lambda: None, **target):
        floor_seconds = []

        def before_round():
            between()
            began = time.perf_counter()
            floor()
            floor_seconds.append(time.perf_counter() - began)
            between()

        benchmark.pedantic(work, setup=before_round, rounds=rounds, warmup_rounds=1)
        ours, theirs = benchmark.stats.stats.median, statistics.median(floor_seconds[1:])
        if nbytes:
            text = f"{{speed:.2f}}x the speed of {floor_name} ({{ours:.1f}} and {{floor:.1f}} GB/s)"
            report(text, speed=theirs / ours, ours=nbytes / ours / 1e9, floor=nbytes / theirs / 1e9)
        else:
            text = f"{{time:.2f}}x the time of {floor_name} ({{ours:.3f}} and {{floor:.3f}} ms)"
            report(text, time=ours / theirs, ours=ours * 1e3, floor=theirs * 1e3)
        if target:
            name, ratio = ("speed", theirs / ours) if nbytes else ("time", ours / theirs)
            targets.check(f"{name} against {floor_name}", ratio, **target)

    return measure


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for row in ROWS:
        terminalreporter.line(row)
