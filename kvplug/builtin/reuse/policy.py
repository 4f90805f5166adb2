"""The order of eviction.

Among the chunks that no other follows, the oldest goes first, unless one is clearly worth less.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import TypeAlias

import kvplug
from kvplug.builtin.reuse.history import History, leading
from kvplug.builtin.reuse.shadow_lru import ShadowLru

_DIGEST_BYTES = 32
_MIN_WORTH_RATIO = 1.5  # a smaller ratio of two worths may be chance
_KEPT_WHEN_BEATEN = 0.25  # the weight that past observations keep when LRU does better


_Entry: TypeAlias = tuple[float, float, int, bytes]


class Reuse(kvplug.EvictionPolicy):
    """Chunks are tracked by name: a scope, which stands for the model, followed by the digest.

    Everything kept for a chunk is bytes and numbers in plain dicts, which the garbage collector does not visit.
    """

    def __init__(self) -> None:
        self._history, self._shadow_lru = History(), ShadowLru()
        self._chunks: dict[bytes, int] = {}  # by name, a bit for each of its groups and ranks that is cached
        self._parents: dict[bytes, bytes] = {}
        self._child_counts: dict[bytes, int] = {}
        self._places: dict[bytes, tuple[bytes, int]] = {}  # by namespace, its model's scope and its bit
        self._namespaces: dict[bytes, list[bytes]] = {}  # by scope, in the order of their bits
        self._leaves: dict[bytes, None] = {}
        self._by_worth: list[_Entry] = []
        self._by_age: list[_Entry] = []
        # The number of each chunk's current entry in the queues; its other entries are stale.
        self._entry_numbers: dict[bytes, int] = {}
        self._unqueued: dict[bytes, None] = {}
        self._numbers = count(1)
        self._newest: bytes | None = None

    def expect(self, parts: Sequence[Sequence[bytes]]) -> None:
        if not parts[0]:
            return
        scope = self._scope_of([keys[0] for keys in parts])
        history, names = self._history, [scope + key[-_DIGEST_BYTES:] for key in parts[0]]
        if self._shadow_lru.score(names, leading(names, self._chunks), len(self._chunks), history.mean_chunks):
            history.fit(kept=_KEPT_WHEN_BEATEN)
        history.see(names)
        history.trim(len(self._chunks))
        self._unqueued.update(dict.fromkeys(filter(self._leaves.__contains__, names)))

    def touch(self, keys: Sequence[bytes]) -> None:
        if not keys:
            return
        self._scope_of(keys)
        chunks, previous, names = self._chunks, None, []
        for key in keys:
            scope, bit = self._places[key[:-_DIGEST_BYTES]]
            name = scope + key[-_DIGEST_BYTES:]
            if name not in chunks and name not in self._child_counts:
                self._leaves[name] = self._unqueued[name] = None
            chunks[name] = chunks.get(name, 0) | bit
            if name != previous:
                if previous and self._parents.get(name) not in chunks:
                    self._link(previous, name)
                names.append(name)
            previous = name
        self._newest = previous
        self._note_stored(names)

    def discard(self, key: bytes) -> None:
        scope, bit = self._places.get(key[:-_DIGEST_BYTES], (b"", 0))
        name = scope + key[-_DIGEST_BYTES:]
        if left := self._chunks.get(name, 0) & ~bit:
            self._chunks[name] = left
        elif self._chunks.pop(name, 0):
            for table in self._leaves, self._unqueued, self._entry_numbers:
                table.pop(name, None)
            self._unlink(name)

    def victims(self) -> Iterator[bytes]:
        self._update_queues()
        named_children, newest = Counter[bytes](), list[bytes]()
        while name := self._next(named_children) or (newest.pop() if newest else None):
            # The pool may skip this chunk, so it is queued again unless it is discarded.
            self._unqueued[name], was_queued = None, self._entry_numbers.pop(name, 0)
            # The prompt that is being stored comes last, since a store never evicts its own chunks.
            if name == self._newest and was_queued:
                newest.append(name)
                continue
            if (parent := self._parents.get(name)) and parent in self._chunks:
                named_children[parent] += 1
                if named_children[parent] == self._child_counts[parent]:
                    self._enqueue(parent)
            bits, namespaces = self._chunks[name], self._namespaces[name[:-_DIGEST_BYTES]]
            yield from (space + name[-_DIGEST_BYTES:] for place, space in enumerate(namespaces) if bits >> place & 1)

    def _next(self, named_children: Counter[bytes]) -> bytes | None:
        def is_current(entry: _Entry) -> bool:
            *_, number, name = entry
            return number == self._entry_numbers.get(name) and self._child_counts.get(name, 0) <= named_children[name]

        for queue in self._by_worth, self._by_age:
            while queue and not is_current(queue[0]):
                heapq.heappop(queue)
        if not self._by_age:
            return None
        (least, *_, cheapest), (_, worth, _, oldest) = self._by_worth[0], self._by_age[0]
        return oldest if self._shadow_lru.is_in_charge or worth <= _MIN_WORTH_RATIO * least else cheapest

    def _scope_of(self, keys: Iterable[bytes]) -> bytes:
        """The scope of these keys' model. Keys that come in one call always belong to one model.

        Two models' chunks of one prompt have the same digest, so the digest alone cannot name a chunk.
        """
        namespaces = sorted({key[:-_DIGEST_BYTES] for key in keys})
        known = (self._places[namespace][0] for namespace in namespaces if namespace in self._places)
        scope = next(known, b"%d" % len(self._places))
        for namespace in namespaces:
            if namespace not in self._places:
                self._places[namespace] = scope, 1 << len(self._namespaces.setdefault(scope, []))
                self._namespaces[scope].append(namespace)
        return scope

    def _link(self, parent: bytes, name: bytes) -> None:
        ancestor: bytes | None = parent
        while name in self._child_counts and ancestor:  # opaque keys may come in any order
            if ancestor == name:
                return
            ancestor = self._parents.get(ancestor)
        self._unlink(name)
        self._parents[name] = parent
        self._child_counts[parent] = self._child_counts.get(parent, 0) + 1
        self._leaves.pop(parent, None)

    def _unlink(self, name: bytes) -> None:
        if (parent := self._parents.pop(name, None)) is None:
            return
        if children := self._child_counts.pop(parent) - 1:
            self._child_counts[parent] = children
        elif parent in self._chunks:
            self._leaves[parent] = self._unqueued[parent] = None

    def _note_stored(self, names: list[bytes]) -> None:
        history = self._history
        if names[-1] not in history.visits:
            known = leading(names, history.visits)
            unknown = [name for name in dict.fromkeys(names[known:]) if name not in history.visits]
            history.extend(names[known - 1] if known else None, unknown)
            history.trim(len(self._chunks))

    def _update_queues(self) -> None:
        if is_due := self._history.is_fit_due():
            self._history.fit()
        if is_due or max(len(self._by_worth), len(self._by_age)) > 4 * len(self._leaves):
            self._by_worth, self._by_age, self._unqueued = [], [], dict(self._leaves)
        for name in self._unqueued:
            if name in self._leaves:
                self._enqueue(name)
        self._unqueued.clear()

    def _enqueue(self, name: bytes) -> None:
        history, worth, time = self._history, 0.0, 0
        number = self._entry_numbers[name] = next(self._numbers)
        if visit := history.visits.get(name):
            worth, time = history.hazards.worth(visit.kind, history.now - visit.time), visit.time
        heapq.heappush(self._by_worth, (worth, time, number, name))
        heapq.heappush(self._by_age, (time, worth, number, name))
