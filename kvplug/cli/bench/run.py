"""Times stores and retrieves through the public API, in rounds that alternate with a baseline's."""

import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from statistics import median

import msgspec
import torch
from rich.console import Console
from rich.progress import track

import kvplug
from kvplug.assembly import TIER_KEYS, worker_tier_choice
from kvplug.cli.bench.limits import Limit, beside_matmul, file_limit, memory_limit
from kvplug.cli.bench.pool import measure_pool
from kvplug.cli.bench.report import Report, Row, best_threshold
from kvplug.cli.shapes import BLOCK_TOKENS, Shape
from kvplug.client.cache import runtime_of
from kvplug.config import Choice, Config, choices_of
from kvplug.core.errors import InputError, UnavailableError
from kvplug.plugins import Kind, Plugins

_READY_SECONDS = 45


def run(
    config: Config, shapes: Mapping[str, Shape], size: int, pool_size: int, rounds: int, device_name: str | None
) -> Report:
    device = _device(device_name)
    report, plugins = Report(torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)), Plugins()
    if config.server and not config.tiers:
        report.notes.append("This config names no tiers; give the server's own to measure those.")
    tiers = [choice for choice in choices_of(config, "tiers") if not plugins.provider(Kind.TIER, choice).attach]
    for name, shape in track(shapes.items(), "Measuring", console=Console(stderr=True), transient=True):
        work = _Work(name, shape, size, device, config, rounds)
        for executor, copy in _executors(device, config.copy).items():
            report.rows += work.measure(executor, copy, None, report)
        for tier in tiers:
            try:
                report.rows += work.measure("as set", config.copy, tier, report)
            except UnavailableError as error:
                report.notes.append(f"{name}: {error}")
    measure_pool(config.copy, pool_size, device, report)
    report.kernel_below = best_threshold(report.rows)
    return report


def _device(name: str | None) -> torch.device:
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device: {error}") from None


def _executors(device: torch.device, copy: kvplug.CopyConfig) -> dict[str, kvplug.CopyConfig]:
    if device.type == "cpu":
        return {"one thread": msgspec.structs.replace(copy, threads=1), "threads": copy}
    if device.type != "cuda" or not kvplug.with_cuda:
        return {"torch": copy}
    # "dma" and "kernel" are what copies use when the layers are not evenly spaced in memory.
    plain = partial(msgspec.structs.replace, copy, strided_dma=False)
    return {"as set": copy, "dma": plain(kernel_below=0), "kernel": plain(kernel_below=2**62)}


class _Work:
    def __init__(self, name: str, shape: Shape, size: int, device: torch.device, config: Config, rounds: int) -> None:
        self._name, self._shape, self._device, self._config, self._rounds = name, shape, device, config, rounds
        chunk_blocks = -(-config.chunk_tokens // BLOCK_TOKENS)
        self._chunk_bytes = chunk_blocks * shape.tensors * shape.fragment_bytes
        self._chunks = max(size // self._chunk_bytes, 1)
        self._size, count = self._chunks * self._chunk_bytes, self._chunks * chunk_blocks
        # A normal distribution compresses about as real KV does.
        block = torch.randn(2 * count, shape.fragment_bytes // 2, dtype=torch.bfloat16, device=device)
        # In one allocation, as vLLM has them.
        self._tensors = block.new_empty(shape.tensors, *block.shape).unbind()
        for number, tensor in enumerate(self._tensors):
            tensor.copy_(block.roll(number, 0))
        blocks = random.Random(0).sample(range(2 * count), 2 * count)
        self._sources, self._targets, self._tokens = blocks[:count], blocks[count:], range(count * BLOCK_TOKENS)

    def measure(self, executor: str, copy: kvplug.CopyConfig, tier: Choice | None, report: Report) -> Iterator[Row]:
        with ExitStack() as cleanup:
            cache = cleanup.enter_context(kvplug.Cache(self._settings(copy, tier)))
            name = f"kvplug bench {secrets.token_hex(8)}"
            model = cache.register(name, revision="", kv=kvplug.PagedKV(self._tensors, BLOCK_TOKENS))
            cleanup.callback(cache.clear, model=name)
            self._wait_until_ready(cache)
            limit = self._limit(tier, cleanup)
            store, retrieve = self._operations(cache, model)

            empty: Callable[[], object] = partial(cache.clear, model=name)

            steps: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
                "store": (empty, store),
                "retrieve": (lambda: cache.clear(tier="cpu") if tier else None, retrieve),
            }
            if limit:
                steps |= {"store limit": (limit.before_store, limit.store), "retrieve limit": (list, limit.retrieve)}
            speeds = self._speeds(steps)
            if (way := cache.status().tiers[-1].way) and (
                note := f"Tier {tier and tier.name} used {way}."
            ) not in report.notes:
                report.notes.append(note)
            for operation, busy in ("store", lambda: (empty(), store())), ("retrieve", retrieve):
                slowdown, seconds = (
                    beside_matmul(self._device, busy) if self._device.type == "cuda" and not tier else (None, None)
                )
                yield Row(
                    self._name,
                    self._shape.fragment_bytes,
                    tier.name if tier else "cpu",
                    executor,
                    operation,
                    speeds[operation],
                    limit.name if limit else None,
                    speeds.get(f"{operation} limit"),
                    slowdown,
                    seconds and self._size / seconds / 1e9,
                )

    def _settings(self, copy: kvplug.CopyConfig, tier: Choice | None) -> Config:
        tiers = [{"type": "cpu", "size": 2 * self._size}, *([{**tier.table, "type": tier.name}] if tier else [])]
        if (worker_tier := worker_tier_choice(self._config, Plugins())) and worker_tier.is_first and tier:
            del tiers[0]
        return msgspec.structs.replace(
            self._config, server=None, plugins=[], tiers=tiers, copy=copy, lookup_seconds=600
        )

    def _wait_until_ready(self, cache: kvplug.Cache) -> None:
        figure = "gpu_pinned_bytes" if self._device.type == "cuda" and kvplug.with_cuda else "faulted_in_bytes"
        deadline = time.monotonic() + _READY_SECONDS
        with runtime_of(cache).service.data_path() as path:
            wanted = 2 * self._size if path.stores_through_pool else 0
            while time.monotonic() < deadline and (
                cache.status().tiers[0].details[figure] < wanted or not path.is_ready()
            ):
                time.sleep(0.01)

    def _limit(self, tier: Choice | None, cleanup: ExitStack) -> Limit | None:
        if tier is None:
            return memory_limit(self._device, self._size)
        options = Choice(tier.name, tier.table, tier.source, tier.place, TIER_KEYS)
        if folder := getattr(options.options(Plugins().provider(Kind.TIER, tier).options), "path", None):
            return cleanup.enter_context(
                file_limit(folder, self._chunks, self._chunk_bytes, self._config.backing.threads)
            )
        return None

    def _operations(self, cache: kvplug.Cache, model: kvplug.Model) -> tuple[Callable[[], None], Callable[[], None]]:
        def store() -> None:
            model.store(model.keys(self._tokens), self._sources).result()
            cache.flush()

        def retrieve() -> None:
            with model.lookup(model.keys(self._tokens)) as hit:
                if model.retrieve(hit, self._targets).result().tokens < len(self._tokens):
                    tier = cache.status().tiers[-1].name
                    raise UnavailableError(
                        f"tier {tier!r} did not give back what was stored: it is failing, or too small"
                    )

        return store, retrieve

    def _speeds(self, steps: Mapping[str, tuple[Callable[[], object], Callable[[], object]]]) -> dict[str, float]:
        seconds = defaultdict(list)
        for _ in range(1 + self._rounds):  # the first warms up
            for name, (prepare, step) in steps.items():
                prepare()
                began = time.perf_counter()
                step()
                seconds[name].append(time.perf_counter() - began)
        if not all(torch.equal(tensor[self._sources], tensor[self._targets]) for tensor in self._tensors):
            raise kvplug.KVPlugError("the KV came back changed")
        for tensor in self._tensors:
            tensor[self._targets] = 0
        return {name: self._size / median(times[1:]) / 1e9 for name, times in seconds.items()}
