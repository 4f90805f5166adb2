"""The metrics: some added up from events, and the rest read from the status at each scrape."""

import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

import kvplug

_MAX_MODELS = 32
_MIN_TENANT_SHARE = 0.01
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_BYTES = tuple(4**power for power in range(7, 18))

Labels = tuple[str, ...]


class _Histogram:
    """Not prometheus_client's histogram, which in an engine's process may keep its values in the engine's files."""

    def __init__(self, name: str, text: str, labels: Labels, bounds: Sequence[float]) -> None:
        self._described, self._labels, self._bounds = (f"kvplug_{name}", text), labels, bounds
        self._counts: dict[Labels, list[int]] = defaultdict(lambda: [0] * (len(bounds) + 1))
        self._sums: dict[Labels, float] = defaultdict(float)

    def observe(self, labels: Labels, value: float) -> None:
        labels = tuple(map(kvplug.printable, labels))
        self._counts[labels][bisect_left(self._bounds, value)] += 1
        self._sums[labels] += value

    def family(self) -> Metric:
        family = HistogramMetricFamily(*self._described, labels=self._labels)
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for labels, counts in self._counts.items():
            family.add_metric(labels, list(zip(names, accumulate(counts), strict=True)), self._sums[labels])
        return family


class Figures(Collector):
    def __init__(self, status: Callable[[], kvplug.Status]) -> None:
        self._status, self._lock = status, threading.Lock()
        self._process = ProcessCollector(registry=None)
        self._asked: Counter[Labels] = Counter()
        self._hit: Counter[Labels] = Counter()
        self._missed: Counter[Labels] = Counter()
        self._lookups = _Histogram("lookup_seconds", "From a lookup's arrival to its answer", (), _SECONDS)
        self._seconds = _Histogram("transfer_seconds", "One transfer's time", ("tier", "operation"), _SECONDS)
        self._bytes = _Histogram("transfer_bytes", "One transfer's KV", ("tier", "operation"), _BYTES)

    def looked_up(self, event: kvplug.LookedUp) -> None:
        with self._lock:
            model = event.model if (event.model,) in self._asked or len(self._asked) < _MAX_MODELS else "other"
            self._asked[model,] += sum(event.hit_tokens.values()) + sum(event.missed_tokens.values())
            for tier, tokens in event.hit_tokens.items():
                self._hit[model, tier] += tokens
            for cause, tokens in event.missed_tokens.items():
                self._missed[model, cause] += tokens
            self._lookups.observe((), event.seconds)

    def transferred(self, event: kvplug.Transferred) -> None:
        with self._lock:
            self._seconds.observe((event.tier, event.operation), event.seconds)
            self._bytes.observe((event.tier, event.operation), event.bytes)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        with self._lock:
            # Every series starts at 0. Otherwise Prometheus's `rate` would miss its first increase.
            hit = {(model, tier.name): 0 for (model,) in self._asked for tier in status.tiers} | self._hit
            missed = {(model, cause): 0 for (model,) in self._asked for cause in kvplug.CAUSES} | self._missed
            families = [
                _family("asked_tokens_total", "Tokens looked up", ("model",), self._asked),
                _family("hit_tokens_total", "Tokens found, whether loaded or not", ("model", "tier"), hit),
                _family("missed_tokens_total", "Tokens not found", ("model", "cause"), missed),
                *(histogram.family() for histogram in (self._lookups, self._seconds, self._bytes)),
            ]
        yield from (*_of_loads(status), *families, *_of_tiers(status), *_of_service(status), *_of_workers(status))
        yield from self._process.collect()


def _of_loads(status: kvplug.Status) -> Iterator[Metric]:
    """The label `model_name` is the served name, as in vLLM's own metrics."""
    labels = ("model", "model_name")
    present = {(model.name, model.served_name or model.name): 1 for model in status.models}
    tokens = Counter({(*names, tier.name): 0 for names in present for tier in status.tiers})
    seconds: dict[Labels, float] = defaultdict(float)
    for loads in status.loads:
        names = (loads.name, loads.served_name or loads.name)
        tokens.update({(*names, tier): count for tier, count in loads.tokens_by_tier.items()})
        if loads.saved_prefill_seconds is not None:
            seconds[names] += loads.saved_prefill_seconds
    yield _family("loaded_tokens_total", "Tokens loaded into engines", (*labels, "tier"), tokens)
    yield _family("saved_prefill_seconds_total", "What computing the loaded tokens would have taken", labels, seconds)
    yield _family("model_info", "1 for each model that is registered, with its served name", labels, present)


def _of_tiers(status: kvplug.Status) -> Iterator[Metric]:
    def each(name: str, text: str, value: Callable[[Any], int | None]) -> Metric:
        return _family(f"tier_{name}", text, ("tier",), {(tier.name,): value(tier) for tier in status.tiers})

    def dropped(tier: Any) -> int:
        return int(tier.details.get("dropped_writes", status.counters.dropped_chunks))

    yield each("up", "0 while a circuit breaker is open or a call hangs", lambda tier: tier.healthy)
    yield each("capacity_bytes", "A tier's size", lambda tier: tier.capacity_bytes)
    yield each("used_bytes", "What its chunks take", lambda tier: tier.used_bytes)
    yield each("held_bytes", "What cannot be evicted now", lambda tier: tier.held_bytes)
    yield each("chunks", "Chunks in it", lambda tier: tier.chunks)
    yield each("waiting_writes", "Chunks in its write queue", lambda tier: tier.details.get("waiting_writes"))
    yield each("stored_chunks_total", "Chunks stored", lambda tier: tier.stored_chunks)
    yield each("evicted_chunks_total", "Chunks evicted", lambda tier: tier.evicted_chunks)
    yield each("expired_chunks_total", "Chunks removed for their age", lambda tier: tier.expired_chunks)
    yield each("retained_bytes", "What retained prefixes keep from eviction", lambda tier: tier.retained_bytes)
    yield _family("tenant_used_bytes", "What the largest tenants hold", ("tier", "tenant"), _large_tenants(status))
    yield each("dropped_chunks_total", "Writes given up for want of room or time", dropped)
    yield each(
        "damaged_chunks_total", "Chunks that failed verification", lambda tier: tier.details.get("damaged_chunks")
    )


def _large_tenants(status: kvplug.Status) -> dict[Labels, int]:
    """Only tenants that hold a sizeable part of a tier. Among many small tenants, each scrape would add new series."""
    return {
        (tier.name, tenant or "none"): size
        for tier in status.tiers
        for tenant, size in tier.largest_tenants.items()
        if size >= _MIN_TENANT_SHARE * (tier.capacity_bytes or tier.used_bytes or 0)
    }


def _of_service(status: kvplug.Status) -> Iterator[Metric]:
    missing_ranks = sum(model.world_size - model.ranks_elsewhere - model.ranks for model in status.models)
    for name, text, value in (
        ("clients", "Open caches", status.clients),
        ("refused_clients_total", "Clients that could not be served", status.refused_clients),
        ("holds", "Live holds", status.holds),
        ("leases", "Live leases", status.leases),
        ("missing_ranks", "Ranks yet to register", missing_ranks),
        ("expired_holds_total", "Holds that nobody claimed or released", status.counters.expired_holds),
        (
            "dropped_events_total",
            "Events lost, which the token counts and histograms lack",
            status.counters.dropped_events,
        ),
    ):
        yield _family(name, text, (), {(): value})
    yield _family("faults_total", "Failures", ("source",), {(source,): n for source, n in status.faults.items()})


def _of_workers(status: kvplug.Status) -> Iterator[Metric]:
    labels, workers = ("worker", "device"), {(str(worker.number), worker.device): worker for worker in status.workers}
    pinned = {key: worker.pinned_bytes for key, worker in workers.items()}
    stopped = {key: worker.state not in ("pinning", "pinned") for key, worker in workers.items()}
    yield _family("worker_pinned_bytes", "How much of the pool a worker has pinned for its GPU", labels, pinned)
    yield _family("worker_pinning_stopped", "1 while pinning fails, or waits for free GPU memory", labels, stopped)
    if (faulted := status.tiers[0].details.get("faulted_in_bytes")) is not None:
        yield _family("pool_faulted_in_bytes", "How much of the pool has physical pages", (), {(): faulted})


def _family(name: str, text: str, labels: Labels, values: Mapping[Any, float | None]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"kvplug_{name}", text, labels=labels)
    # Equal series are added up. Two names may be equal once escaped, and a repeated series would fail the scrape.
    series: dict[Labels, float] = defaultdict(float)
    for its_labels, value in values.items():
        if value is not None:
            series[tuple(map(kvplug.printable, its_labels))] += value
    for its_labels, value in series.items():
        family.add_metric(its_labels, value)
    return family
