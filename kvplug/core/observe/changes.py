"""What has entered and left the tiers, for engines that follow it through `Model.changes`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvplug.core.events import Change, Changes, ChunkNote, ChunksCleared, ChunksStored
from kvplug.core.observe.notes import Notes

_MOST_UNTAKEN_KEYS = 2**17
_BACKLOG_PAGE = 256


@dataclass
class _Follower:
    namespaces: tuple[bytes, ...]
    backlog: list[bytes]
    """The chunks that had notes when it began, and that it has yet to be told of."""
    events: list[Change] = field(default_factory=list)
    keys: int = 0


class Journal:
    """The caller holds the pool's lock."""

    def __init__(self, pool: str) -> None:
        self._pool = pool
        self._followers: dict[int, _Follower] = {}
        self._notes = Notes()

    @property
    def is_in_use(self) -> bool:
        return bool(self._followers or self._notes.by_key)

    def wants_hits_of(self, owner: int) -> bool:
        return owner in self._followers or bool(self._notes.by_key)

    def add(self, change: Change) -> None:
        if self._notes.by_key:
            self._notes.follow(change)
        self._tell_all(change)

    def add_hit(self, owner: int, keys_by_tier: Mapping[str, list[bytes]]) -> None:
        """A hit may be on chunks that were stored before anyone knew their prompt."""
        for tier, keys in keys_by_tier.items():
            if news := self._notes.found_in(tier, keys):
                self._tell_all(ChunksStored(tier, news))
            if owner in self._followers:  # until it has been told too much
                self._tell(owner, ChunksStored(tier, keys))

    def add_notes(self, owner: int, notes: Sequence[ChunkNote], pooled: list[bytes]) -> None:
        for note in notes:
            self._notes.add(owner, note.key, note.data, note.position)
        self._tell_all(ChunksStored(self._pool, self._notes.found_in(self._pool, pooled)))

    def take(self, owner: int, namespaces: Sequence[bytes]) -> Changes:
        if (follower := self._followers.get(owner)) is None:
            self._followers[owner] = _Follower(own := tuple(namespaces), self._notes.keys_in(own))
            return Changes([], self._pool, is_whole=False)
        events, follower.events, follower.keys = follower.events, [], 0
        stored = [key for event in events if isinstance(event, ChunksStored) for key in event.keys]
        for _ in range(min(len(follower.backlog), _BACKLOG_PAGE)):
            if note := self._notes.by_key.get(key := follower.backlog.pop()):
                events += [ChunksStored(tier, [key]) for tier in note.tiers]
                stored.append(key)
        return Changes(events, self._pool, is_whole=True, notes=self._unknown_notes(owner, stored))

    def forget(self, owner: int) -> None:
        self._followers.pop(owner, None)

    def _unknown_notes(self, owner: int, keys: Sequence[bytes]) -> list[ChunkNote]:
        found = []
        for key in keys:
            if (note := self._notes.by_key.get(key)) and note.tiers and owner not in note.known_to:
                note.known_to = (*filter(self._followers.__contains__, note.known_to), owner)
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
        if follower.keys > _MOST_UNTAKEN_KEYS:
            self.forget(owner)
