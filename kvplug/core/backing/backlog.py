"""The chunks that wait to be written to one tier. They are written head first, so that what is written can hit."""

import heapq
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from kvplug.core.calls import Span
from kvplug.core.pool.index import Index
from kvplug.core.registry import Deployment, Shard

RANK_WAIT_SECONDS = 1.0
"""After this long, an idle tier writes a row even though some ranks have not stored their part of it."""
# A store's later spans follow its dropped head within this time. A span that comes later is from another request.
_OFFER_AGAIN_SECONDS = 10.0
_MAX_DROPPED_ROWS = 2**16

RowName: TypeAlias = tuple[Deployment, bytes]


@dataclass(eq=False, slots=True)
class Row:
    """One chunk of a prompt on all of an engine's shards. A hit needs the whole row, and the rows before it."""

    deployment: Deployment
    digest: bytes
    previous: bytes | None
    """The digest of the row before it in the prompt, if this row is useless without that one."""
    changed_at: float
    tenant: str
    shards: set[Shard] = field(default_factory=set)
    """The shards that have stored this chunk so far."""
    place: int = 0
    """The row's position in the queue of ready rows."""
    first_failed_at: float | None = None
    was_evicted: bool = False
    """Whether the row was dropped because the pool had evicted it."""

    @property
    def name(self) -> RowName:
        return self.deployment, self.digest

    def is_cleared_by(self, prefix: bytes, tenant: str | None) -> bool:
        return tenant in (None, self.tenant) and any(shard.namespace.startswith(prefix) for shard in self.shards)


class Backlog:
    """One tier's write queue. A row is gathering until all ranks have stored their part, and is then ready to write.

    The queue pins nothing, so a slow tier costs the pool no room. If the pool evicts a queued row, that row and the
    rows after it are dropped.
    """

    def __init__(self, index: Index, max_keys: int, count_dropped: Callable[[int], None]) -> None:
        self._index, self._max_keys, self._count_dropped = index, max_keys, count_dropped
        self.keys = 0
        self._gathering: OrderedDict[RowName, Row] = OrderedDict()  # rows that some ranks have not stored yet
        self._ready: dict[RowName, Row] = {}
        self._heap: list[tuple[int, int, Row]] = []  # of the ready rows
        self._dropped: OrderedDict[RowName, Row] = OrderedDict()
        self._numbers = itertools.count()

    @property
    def is_gathering(self) -> bool:
        return bool(self._gathering)

    def offer(self, deployment: Deployment, span: Span, offered: Sequence[tuple[int, Shard]], alone: bool) -> None:
        """Queues chunks, given as (index in the span, shard) in rising order.

        With `alone`, they wait for no other rank.
        """
        self._drop_evicted_rows()
        now, groups = time.monotonic(), [] if alone else _shards_by_group(deployment)
        is_chained = span.is_prompt and any(shard.layout.kind == "full" for shard in deployment.shards)
        if is_chained and span.previous:
            self._offer_dropped_head(deployment, span.previous, now)
        for chunk, pairs in itertools.groupby(offered, key=lambda pair: pair[0]):
            previous = (span.digests[chunk - 1] if chunk else span.previous) if is_chained else None
            new = Row(deployment, span.digests[chunk], previous, now, span.context.tenant)
            row = self._add(new, {shard for _, shard in pairs}, alone)
            if row and all(
                shards <= row.shards or (is_optional and shards.isdisjoint(row.shards))
                for shards, is_optional in groups
            ):
                self._make_ready(row)

    def stop_gathering(self, older_than_seconds: float = 0) -> None:
        """Makes gathering rows ready, without waiting any longer for the ranks that they lack."""
        since = time.monotonic() - older_than_seconds
        for row in list(itertools.takewhile(lambda row: row.changed_at <= since, self._gathering.values())):
            self._make_ready(row)

    def next_place(self) -> int:
        """A place in the queue that is behind every row that is ready now."""
        return next(self._numbers)

    def first(self) -> Row | None:
        return self._heap[0][2] if self._heap else None

    def take_first(self) -> Row:
        row = heapq.heappop(self._heap)[2]
        del self._ready[row.name]
        self.keys -= len(row.shards)
        return row

    def is_usable(self, row: Row) -> bool:
        """Whether the pool still has all of the row, and the row before it was not dropped."""
        return (row.deployment, row.previous) not in self._dropped and self._is_in_pool(row)

    def put_back(self, row: Row, shards: set[Shard]) -> None:
        """Queues these shards of a taken row again, at the place that the row had."""
        if (known := self._ready.get(row.name) or self._gathering.get(row.name)) is None:
            known = self._ready[row.name] = replace(row, shards=set())
            heapq.heappush(self._heap, (row.place, next(self._numbers), known))
        self.keys += len(shards - known.shards)
        known.shards |= shards

    def drop(self, row: Row, keys: int) -> None:
        """Counts `keys` keys as dropped, and keeps the rows after this one out. The row must no longer be queued."""
        self._count_dropped(keys)
        row.changed_at, row.was_evicted, self._dropped[row.name] = time.monotonic(), not self._is_in_pool(row), row
        if len(self._dropped) > _MAX_DROPPED_ROWS:
            self._dropped.popitem(last=False)

    def allow_tails(self, name: RowName) -> None:
        """Lets the rows after a dropped row in again, because that row reaches the tier in another way."""
        self._dropped.pop(name, None)

    def forget(self, prefix: bytes, tenant: str | None) -> None:
        for rows in (self._gathering, self._ready, self._dropped):
            for row in [row for row in rows.values() if row.is_cleared_by(prefix, tenant)]:
                del rows[row.name]
        self._heap = sorted(entry for entry in self._heap if entry[2].name in self._ready)
        self.keys = sum(len(row.shards) for row in self._rows())

    def _is_in_pool(self, row: Row) -> bool:
        return all(self._index.location_of(shard.namespace + row.digest) for shard in row.shards)

    def _rows(self) -> Iterator[Row]:
        return itertools.chain(self._gathering.values(), self._ready.values())

    def _add(self, new: Row, shards: set[Shard], alone: bool) -> Row | None:
        """Adds shards to a row, which may be new. Returns the row if it is still gathering."""
        name = new.name
        if row := self._gathering.get(name) or self._ready.get(name):
            self.keys += len(shards - row.shards)
            row.shards |= shards
            return row if name in self._gathering else None
        dropped = self._dropped.pop(name, None)
        if dropped and dropped.shards.isdisjoint(shards) and new.changed_at < dropped.changed_at + _OFFER_AGAIN_SECONDS:
            dropped.shards |= shards  # a slower rank of the same store
            self.drop(dropped, len(shards))
            return None
        new.shards, width = shards, len(shards if alone else new.deployment.shards)
        promised = len(self._gathering) * (width - 1)  # room kept for the ranks that gathering rows still await
        is_full = self.keys and self.keys + promised + width > self._max_keys
        if is_full or (new.deployment, new.previous) in self._dropped:
            self.drop(new, len(shards))
            return None
        self._gathering[name] = new
        self.keys += len(shards)
        return new

    def _make_ready(self, row: Row) -> None:
        self._ready[row.name] = self._gathering.pop(row.name)
        row.place = next(self._numbers)
        heapq.heappush(self._heap, (row.place, row.place, row))

    def _drop_evicted_rows(self) -> None:
        """Drops evicted rows from the front, so that in a stall they do not crowd out chunks that the pool has."""
        while (row := self.first()) and not self.is_usable(row):
            self.drop(self.take_first(), len(row.shards))
        while (row := next(iter(self._gathering.values()), None)) and not self.is_usable(row):
            del self._gathering[row.name]
            self.keys -= len(row.shards)
            self.drop(row, len(row.shards))

    def _offer_dropped_head(self, deployment: Deployment, digest: bytes | None, now: float) -> None:
        """Queues the dropped rows before `digest` again.

        A head that keeps hitting in the pool is never stored again, so once dropped it would keep all its tails out for
        ever.
        """
        head: list[Row] = []
        while digest and (row := self._dropped.get((deployment, digest))):
            is_back = row.was_evicted and self._is_in_pool(row)  # so another request has fetched or stored it
            if now < row.changed_at + _OFFER_AGAIN_SECONDS and not is_back:
                return
            head.append(row)
            digest = row.previous
        for row in reversed(head):
            del self._dropped[row.name]
            # If the pool no longer has the row, it stops blocking its tails: the engine may have loaded it from this
            # tier.
            again = Row(*row.name, row.previous, now, row.tenant)
            if self.is_usable(row) and (new := self._add(again, row.shards, alone=True)):
                self._make_ready(new)


def _shards_by_group(deployment: Deployment) -> list[tuple[set[Shard], bool]]:
    """Each group's shards, and whether a row may lack the group. Windows and states are stored only at some chunks."""
    groups: dict[tuple[str, bool], set[Shard]] = {}
    for shard in deployment.shards:
        groups.setdefault((shard.group, shard.layout.kind != "full"), set()).add(shard)
    return [(shards, is_optional) for (_, is_optional), shards in groups.items()]
