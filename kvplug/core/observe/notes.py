"""What engines have said about chunks, kept for other engines and for their own next run.

The service knows a chunk only by its key. A router needs the chunk's tokens, which only an engine has seen.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from kvplug.core.events import Change, ChunkNote, ChunksCleared, ChunksStored

_MAX_BYTES = 2**27
_BYTES_PER_ENTRY = 400


@dataclass(slots=True)
class Note:
    data: bytes
    position: int
    """The position of its chunk in the prompt."""
    tiers: tuple[str, ...]
    """The tiers that are known to have the chunk."""
    known_to: tuple[int, ...]
    """The numbers of the followers that have been given this note."""
    added_at: float


class Notes:
    """A note is deleted when its chunk leaves the last tier. Over the size limit, the least recently used go first."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[bytes, Note] = OrderedDict()
        self._bytes = 0

    def add(self, note: ChunkNote, known_to: tuple[int, ...]) -> None:
        tiers = self._remove(note.key).tiers if note.key in self.by_key else ()
        self.by_key[note.key] = Note(note.data, note.position, tiers, known_to, time.monotonic())
        self._bytes += len(note.data) + _BYTES_PER_ENTRY
        while self._bytes > _MAX_BYTES:
            self._remove(next(iter(self.by_key)))

    def follow(self, change: Change) -> None:
        if isinstance(change, ChunksStored):
            self.found_in(change.tier, change.keys)
            return
        if isinstance(change, ChunksCleared):
            keys = [key for key in self.by_key if key.startswith(change.prefix)]
        else:
            keys = change.keys
        for key in keys:
            if note := self.by_key.get(key):
                note.tiers = tuple(tier for tier in note.tiers if tier != change.tier)
                if not note.tiers:
                    self._remove(key)

    def forget(self, prefix: bytes, added_before: float) -> None:
        for key in [
            key for key, note in self.by_key.items() if note.added_at < added_before and key.startswith(prefix)
        ]:
            self._remove(key)

    def found_in(self, tier: str, keys: Iterable[bytes]) -> list[bytes]:
        """Records that `tier` has these chunks. Returns the keys whose notes did not know that yet."""
        newly_found = []
        for key in keys:
            if note := self.by_key.get(key):
                self.by_key.move_to_end(key)
                if tier not in note.tiers:
                    note.tiers += (tier,)
                    newly_found.append(key)
        return newly_found

    def keys_in(self, namespaces: tuple[bytes, ...]) -> list[bytes]:
        """The keys that have notes, with the last positions first. So `pop` returns each prompt's chunks head first."""
        keys = [key for key in self.by_key if key.startswith(namespaces)]
        return sorted(keys, key=lambda key: -self.by_key[key].position)

    def _remove(self, key: bytes) -> Note:
        note = self.by_key.pop(key)
        self._bytes -= len(note.data) + _BYTES_PER_ENTRY
        return note
