"""What kvplug says in an engine's log."""

import copy
import logging
from collections.abc import Sequence

import kvplug
from kvplug.client.cache import Cache
from kvplug.client.model import Model
from kvplug.core.errors import UnavailableError
from kvplug.core.sizes import format_size
from kvplug.core.status import TierStatus
from kvplug.core.text import printable

log = logging.getLogger("kvplug")


class _Forwarder(logging.Handler):
    def __init__(self, target: logging.Logger, names_level: bool) -> None:
        super().__init__()
        self._target, self._names_level = target, names_level

    def emit(self, record: logging.LogRecord) -> None:
        if self._target.isEnabledFor(record.levelno):
            message, record = record.getMessage(), copy.copy(record)
            if not message.startswith("kvplug"):
                message = f"kvplug: {message}"
            record.msg, record.args = f"{record.levelname} {message}" if self._names_level else message, None
            self._target.handle(record)


def log_through(engine_logger: str, *, names_level: bool = False) -> None:
    """Send kvplug's messages to the engine's logger of this name, and to no other.

    `names_level` puts the level into each message, for a log format that does not show it. The call does nothing if the
    logger `kvplug` already has a handler, such as one from the operator's logging config.
    """
    if not log.handlers:
        log.addHandler(_Forwarder(logging.getLogger(f"{engine_logger}.kvplug"), names_level))
        log.propagate = False
        # The engine may set its level later, so the forwarder asks for it each time.
        log.setLevel(log.level or logging.INFO)


def log_start(cache: Cache, models: Sequence[Model], revision: str, *, local_ranks: int | None = None) -> None:
    """Log the version, the pool, the tiers and the model in one line. Call it once for each engine.

    `models` are those of one rank. There are several if the engine registers each group separately. `local_ranks` is
    how many of the engine's ranks share this pool, by default all of them.
    """
    build = f"kvplug {kvplug.__version__} ({'with CUDA' if kvplug.with_cuda else 'CPU-only build'})"
    server = "private server" if cache.config.server is None else "server"
    where = f"{server} at {cache.address}" if cache.address else "no server"
    try:
        tiers = cache.status().tiers
    except UnavailableError:
        state = f"is waiting for its {where}, so the pool and the tiers are not known yet"
    else:
        size = tiers[0].capacity_bytes or 0
        tokens = int(size / sum(_bytes_per_token(model, local_ranks) for model in models))
        state = f"is on: pool {format_size(size)} (about {tokens:,} tokens); tiers {_listed(tiers)}; {where}"
    log.info("%s", printable(f"{build} {state}; model {models[0].name}, revision {revision}"))


def _bytes_per_token(model: Model, local_ranks: int | None) -> float:
    """The room that one token takes in the pool. Bytes that several ranks have in common are counted once."""
    ranks, size = local_ranks or model.rank.world_size, model.chunk_tokens
    return sum(
        layout.chunk_bytes(size) / size * -(-ranks // layout.ranks_with_same_bytes(model.rank.tp_size))
        for layout in model.layouts.values()
    )


def _listed(tiers: Sequence[TierStatus]) -> str:
    pool, *backing = tiers
    sized = (
        f"{tier.name} ({format_size(tier.capacity_bytes)})" if tier.capacity_bytes else tier.name for tier in backing
    )
    return ", ".join([pool.name, *sized])
