"""kvplug's stores and removals, as vLLM's own KV events."""

import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import kvplug
from kvplug_vllm.internals import BlockEvents, Request

_MAX_CHUNKS = 2**16
_POLL_SECONDS = 0.02
# vLLM publishes only while it steps. It is kept stepping this long, to announce the writes to backing tiers.
_LINGER_SECONDS = 1.0
_IDLE_SECONDS = 0.5
_MAX_REPEATED_IN_A_STEP = 256


@dataclass(slots=True)
class _Chunk:
    blocks: Any
    position: int
    tiers: dict[str, str] = field(default_factory=dict)
    """The tiers in which the chunk has been announced, each with vLLM's name for its medium."""


class Announcer:
    """Turns the server's changes into vLLM's KV events.

    An event needs a chunk's tokens and hashes, which only a request has. So each engine leaves them with the server as
    the chunk's note, for the host's other engines and for its own next run.
    """

    def __init__(self, model: kvplug.Model, events: BlockEvents, *, loads: bool) -> None:
        self._model, self._events = model, events
        one = model.opaque_keys([b""])
        # Only one slice of each group is followed, and only one rank.
        self._namespaces = {
            layout.engine_group(group): model.chunk_keys(one, group=group)[0].namespace
            for group, layout in reversed(model.layouts.items())
        }
        self._chunks: OrderedDict[bytes, _Chunk] = OrderedDict()
        self._out: list[Any] = []
        self._to_repeat: deque[_Chunk] = deque()
        self._leaves_notes, self._reads_notes = True, loads
        self._has_announced = self._has_had_request = False
        self._asked: Future[kvplug.Changes] | None = model.changes()
        self._ask_at, self._busy_until, self._taken_at = 0.0, 0.0, time.monotonic()
        self._lock = threading.RLock()

    @property
    def is_busy(self) -> bool:
        return bool(self._out or self._to_repeat or self._busy_until)

    def linger(self) -> None:
        self._busy_until = time.monotonic() + _LINGER_SECONDS

    def learn(self, request: Request, digests: Sequence[bytes], first: int = 0, *, saves: bool = True) -> None:
        """Records the tokens and hashes of a request's chunks.

        Call it before they are looked up or stored. A request that is not saved leaves no tokens with the server.
        """
        size, notes = self._model.chunk_tokens, []
        with self._lock:
            if not self._has_had_request:  # a router may have subscribed only when the engine was ready
                self._has_had_request = True
                self.repeat()
            for group, namespace in self._namespaces.items():
                for position in range(first, len(digests)):
                    if (chunk := self._chunks.get(key := namespace + digests[position])) is None:
                        blocks = self._events.describe(request, int(group), position * size, (position + 1) * size)
                        if blocks is None:
                            continue
                        chunk = self._chunks[key] = _Chunk(blocks, position)
                    self._chunks.move_to_end(key)
                    # An event contains the salt, which must not reach the server.
                    if saves and self._leaves_notes and not (chunk.tiers or request.is_salted):
                        notes.append(kvplug.ChunkNote(key, position, self._events.encode(chunk.blocks)))
            self._keep_to_limit()
        self._model.leave_notes(notes)

    def repeat(self) -> None:
        """Announces all chunks again, for a router that has forgotten or missed them."""
        with self._lock:
            announced = (chunk for chunk in self._chunks.values() if chunk.tiers)
            self._to_repeat = deque(sorted(announced, key=lambda chunk: chunk.position))

    def set_apart(self) -> None:
        """Withdraws all chunks and stops sharing notes, since the engine uses keys of its own from now on."""
        with self._lock:
            self._withdraw()
            self._chunks.clear()
            self._leaves_notes = self._reads_notes = False

    def take(self) -> list[Any]:
        """Returns the events to publish. Call it at the end of each step."""
        with self._lock:
            self._taken_at = time.monotonic()
            if self._taken_at >= self._busy_until:
                self._busy_until = 0
            return self._take()

    def publish_while_idle(self, publish: Callable[[list[Any]], None]) -> None:
        """Starts a thread that publishes while this engine is idle, since other engines go on storing and evicting.

        The thread ends when the cache closes.
        """

        def run() -> None:
            pause = _IDLE_SECONDS
            with suppress(kvplug.ClosedError, RuntimeError):  # vLLM's publisher raises RuntimeError once it is closed
                while True:
                    time.sleep(pause)
                    with self._lock:
                        is_idle = time.monotonic() > self._taken_at + _IDLE_SECONDS
                        if events := is_idle and self._take():
                            publish(events)
                    pause = _POLL_SECONDS if events else _IDLE_SECONDS / 2

        threading.Thread(target=run, name="kvplug events", daemon=True).start()

    def _take(self) -> list[Any]:
        if self._asked and self._asked.done():
            self._apply(self._asked.result())
            self._asked = None
        if self._asked is None and (now := time.monotonic()) >= self._ask_at:
            self._asked, self._ask_at = self._model.changes(), now + _POLL_SECONDS
        for _ in range(min(len(self._to_repeat), _MAX_REPEATED_IN_A_STEP)):
            chunk = self._to_repeat.popleft()
            for medium in set(chunk.tiers.values()):
                # A router may count how often a block was stored, and then wait for as many removals.
                self._out += [*self._events.removed([chunk.blocks], medium), self._events.stored(chunk.blocks, medium)]
        out, self._out = self._out, []
        return out

    def _apply(self, changes: kvplug.Changes) -> None:
        if not changes.is_whole:
            self._withdraw()
        for notes, is_recent in ((changes.notes, True), (changes.earlier_notes, False)) if self._reads_notes else ():
            for note in notes:
                if note.key not in self._chunks and (blocks := self._events.decode(note.data)):
                    self._chunks[note.key] = _Chunk(blocks, note.position)
                    # Earlier notes come head first, so the ends of their prompts are dropped first at the limit.
                    self._chunks.move_to_end(note.key, last=is_recent)
        for event in changes.events:
            if isinstance(event, kvplug.ChunksCleared):
                self._remove(self._chunks.values(), event.tier)
            elif isinstance(event, kvplug.ChunksRemoved):
                self._remove(filter(None, map(self._chunks.get, event.keys)), event.tier)
            else:
                medium = self._events.medium(is_pool=event.tier == changes.pool)
                for chunk in filter(None, map(self._chunks.get, event.keys)):
                    # The chunk's parent may not be repeated yet, and llm-d drops a block whose parent is unknown.
                    if self._to_repeat and not chunk.tiers:
                        self._to_repeat.append(chunk)
                    if medium not in chunk.tiers.values():
                        self._out.append(self._events.stored(chunk.blocks, medium))
                    chunk.tiers[event.tier], self._has_announced = medium, True
        self._keep_to_limit()
        if changes.notes or changes.earlier_notes:  # more may follow
            self.linger()

    def _keep_to_limit(self) -> None:
        while len(self._chunks) > _MAX_CHUNKS:
            _, chunk = self._chunks.popitem(last=False)
            self._remove([chunk])

    def _withdraw(self) -> None:
        if self._has_announced:  # while the server is away, every answer asks for this
            self._remove(self._chunks.values())
            self._has_announced = False

    def _remove(self, chunks: Iterable[_Chunk], tier: str | None = None) -> None:
        """Removes chunks from one tier, or from all. A medium loses a chunk only when all its tiers have."""
        gone = defaultdict(list)
        for chunk in chunks:
            media = set(chunk.tiers.values())
            chunk.tiers = {name: medium for name, medium in chunk.tiers.items() if tier not in (None, name)}
            for medium in media.difference(chunk.tiers.values()):
                gone[medium].append(chunk.blocks)
        for medium, blocks in gone.items():
            self._out += self._events.removed(blocks, medium)
