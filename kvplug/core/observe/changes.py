"""What has entered and left the tiers, for engines that follow it through `Model.changes`."""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvplug.core.events import Change, Changes, ChunkNote, ChunksCleared, ChunksStored
from kvplug.core.observe.notes import Notes

_MAX_UNTAKEN_KEYS = 2**17
# An answer ends after the event that takes it past this many notes.
_NOTES_PER_ANSWER = 256


@dataclass
class _Follower:
    """An owner that calls `Model.changes`, and what it has not been told yet."""

    namespaces: tuple[bytes, ...]
    backlog: list[bytes]
    """The keys that had notes when the owner began to follow, and that it has not been told about yet."""
    events: deque[Change] = field(default_factory=deque)
    keys: int = 0
    number: int = field(default_factory=itertools.count(1).__next__)
    """Identifies this follower.

    An owner that starts over gets a new number, since its last answer may have been lost.
    """


class Journal:
    """The caller holds the pool's lock."""

    def __init__(self, pool: str) -> None:
        self._pool = pool
        self._followers: dict[int, _Follower] = {}
        self._notes = Notes()

    @property
    def is_in_use(self) -> bool:
        return bool(self._followers or self._notes.by_key)

    def wants_hits_of(self, owner: int | None) -> bool:
        return self.is_in_use if owner is None else owner in self._followers or bool(self._notes.by_key)

    def add(self, change: Change) -> None:
        if self._notes.by_key:
            self._notes.follow(change)
        self._tell_all(change)

    def add_hit(self, owner: int | None, keys_by_tier: Mapping[str, list[bytes]]) -> None:
        """Reports a hit's chunks as stored: they may have been stored before any engine left a note about them.

        If `owner` is None, every follower is told.
        """
        for tier, keys in keys_by_tier.items():
            newly_found = self._notes.found_in(tier, keys)
            self._tell_all(ChunksStored(tier, keys if owner is None else newly_found))
            if owner in self._followers:  # a follower is dropped when too much is queued for it
                self._tell(owner, ChunksStored(tier, keys))

    def add_notes(self, owner: int, notes: Sequence[ChunkNote], pooled: list[bytes]) -> None:
        known_to = (self._followers[owner].number,) if owner in self._followers else ()
        for note in notes:
            self._notes.add(note, known_to)
        self._tell_all(ChunksStored(self._pool, self._notes.found_in(self._pool, pooled)))

    def take(self, owner: int, namespaces: Sequence[bytes]) -> Changes:
        if (follower := self._followers.get(owner)) is None:
            self._followers[owner] = _Follower(own := tuple(namespaces), self._notes.keys_in(own))
            return Changes([], self._pool, is_whole=False)
        changes = Changes([], self._pool, is_whole=True)
        while follower.events and len(changes.notes) < _NOTES_PER_ANSWER:
            changes.events.append(event := follower.events.popleft())
            follower.keys -= 1 if isinstance(event, ChunksCleared) else len(event.keys)
            if isinstance(event, ChunksStored) and self._notes.by_key:
                changes.notes.extend(self._unknown_notes(follower, event.keys))
        # The backlog describes where chunks are now, so it must come after all older events.
        for _ in range(0 if follower.events else min(len(follower.backlog), _NOTES_PER_ANSWER)):
            if note := self._notes.by_key.get(key := follower.backlog.pop()):
                changes.events.extend(ChunksStored(tier, [key]) for tier in note.tiers)
                changes.earlier_notes.extend(self._unknown_notes(follower, [key]))
        return changes

    def forget(self, owner: int) -> None:
        self._followers.pop(owner, None)

    def forget_notes(self, prefix: bytes = b"", added_before: float = math.inf) -> None:
        """Deletes notes. They may hold a prompt's tokens, so none may outlive an erasure or `max_age_seconds`."""
        self._notes.forget(prefix, added_before)

    def _unknown_notes(self, follower: _Follower, keys: Sequence[bytes]) -> list[ChunkNote]:
        found, present = [], {other.number for other in self._followers.values()}
        for key in keys:
            if (note := self._notes.by_key.get(key)) and note.tiers and follower.number not in note.known_to:
                note.known_to = (*present.intersection(note.known_to), follower.number)
                found.append(ChunkNote(key, note.position, note.data))
        return found

    def _tell_all(self, change: Change) -> None:
        for owner in list(self._followers):
            self._tell(owner, change)

    def _tell(self, owner: int, change: Change) -> None:
        follower = self._followers[owner]
        if isinstance(change, ChunksCleared):
            count = int(follower.namespaces[0].startswith(change.prefix))
        else:
            change = type(change)(change.tier, [key for key in change.keys if key.startswith(follower.namespaces)])
            count = len(change.keys)
        if count:
            follower.events.append(change)
            follower.keys += count
        if follower.keys > _MAX_UNTAKEN_KEYS:
            self.forget(owner)
