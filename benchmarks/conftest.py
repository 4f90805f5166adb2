"""Benchmarks report ratios to a floor that is measured in the same run, since machines differ and drift."""

import statistics
import time

import pytest

ROWS = []


@pytest.fixture
def against_floor(benchmark, request):
    """Times `work` and `floor` in alternate rounds, and records the ratio of their median speeds."""

    def measure(work, floor, *, floor_name, setup=lambda: None, rounds=15, nbytes=None):
        floor_seconds = []

        def before_round():
            began = time.perf_counter()
            floor()
            floor_seconds.append(time.perf_counter() - began)
            setup()

        benchmark.pedantic(work, setup=before_round, rounds=rounds, warmup_rounds=1)
        if benchmark.stats:
            ours, theirs = benchmark.stats.stats.median, statistics.median(floor_seconds[1:])
            benchmark.extra_info["speed_over_floor"] = theirs / ours

            def show(seconds):
                return f"{nbytes / seconds / 1e9:.1f} GB/s" if nbytes else f"{seconds * 1e3:.3f} ms"

            ROWS.append(f"{request.node.name:48} {theirs / ours:5.2f}x  {show(ours)}; {floor_name}: {show(theirs)}")

    return measure


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("speed as a multiple of the floor's (medians; higher is better)")
    for row in ROWS:
        terminalreporter.line(row)
