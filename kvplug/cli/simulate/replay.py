"""Replays a trace, through the real service and through the offline optimum."""

import heapq
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import takewhile

from kvplug.assembly import create_service
from kvplug.cli.simulate.traces import Trace
from kvplug.config import Config
from kvplug.core import calls
from kvplug.core.errors import PluginError
from kvplug.core.faults import Faults
from kvplug.core.keys import DIGEST_BYTES
from kvplug.core.layout import Layout
from kvplug.core.namespace import Identity, Registration
from kvplug.core.service import Service
from kvplug.plugins import Plugins

_PAGE_BYTES, _OWNER = 4096, 0
_ONE_PAGE_A_BLOCK = Registration(
    identity=Identity(name="trace", revision="", hasher=""),
    chunk_tokens=1,
    groups={"kv": Layout(block_size=1, block_bytes=_PAGE_BYTES, dtype="", arrangement="")},
)


def through_service(trace: Trace, blocks: int, policy: str) -> Iterator[int]:
    """Yields each request's hit, in blocks. Nothing is copied, so the pool takes no memory."""
    pool = {"type": "cpu", "size": min(blocks, trace.distinct_blocks + 1) * _PAGE_BYTES, "prefault": False}
    config = Config(eviction=policy, tiers=[pool])  # not loaded, since KVPLUG_ variables must not change the figures
    with ExitStack() as cleanup:
        service = create_service(config, Plugins(), faults := Faults(), cleanup)
        service.call(calls.Register(_OWNER, _ONE_PAGE_A_BLOCK))
        for request in trace.requests:
            digests = [block.to_bytes(DIGEST_BYTES, "little") for block in request]
            found = service.call(calls.Lookup(_OWNER, digests, 0))
            if found.ticket:
                service.call(calls.Release(_OWNER, found.ticket))
            for first in range(found.end, len(digests), calls.STORED_SPAN_CHUNKS):
                _store(service, digests, first)
            yield found.end
    if faults.counts():
        raise PluginError(f"policy {policy!r} failed, so these would not be its figures")


def _store(service: Service, prompt: list[bytes], first: int) -> None:
    digests = prompt[first : first + calls.STORED_SPAN_CHUNKS]
    span = calls.Span(digests, {"kv": list(range(len(digests)))}, first, prompt[first - 1] if first else None)
    lease = service.call(calls.Reserve(_OWNER, span, prompt[:first]))
    service.call(calls.Commit(_OWNER, lease.ticket))


def optimum(trace: Trace, blocks: int) -> Iterator[int]:
    """Yields each request's hit under the best policy: it evicts what is needed furthest in the future, tails first."""
    later: dict[int, int] = {}
    next_uses = []
    for time, request in reversed(list(enumerate(trace.requests))):
        next_uses.append([later.get(block, len(trace.requests)) for block in request])
        later.update(dict.fromkeys(request, time))

    cached: dict[int, int] = {}
    furthest: list[tuple[int, int, int]] = []
    for request, uses in zip(trace.requests, reversed(next_uses), strict=True):
        yield sum(1 for _ in takewhile(cached.__contains__, request))
        for position, (block, use) in enumerate(zip(request, uses, strict=True)):
            cached[block] = use
            heapq.heappush(furthest, (-use, -position, block))
        while len(cached) > blocks:
            use, _, block = heapq.heappop(furthest)
            if cached.get(block) == -use:
                del cached[block]
