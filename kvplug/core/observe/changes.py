"""What has entered and left the tiers, for engines that follow it through `Model.changes`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvplug.core.events import Change, Changes, ChunksCleared, ChunksStored

_MOST_UNTAKEN_KEYS = 2**17


@dataclass
class _Follower:
    namespaces: tuple[bytes, ...]
    events: list[Change] = field(default_factory=list)
    keys: int = 0


class Journal:
    """The caller holds the pool's lock."""

    def __init__(self, pool: str) -> None:
        self._pool = pool
        self._followers: dict[int, _Follower] = {}

    @property
    def has_followers(self) -> bool:
        return bool(self._followers)

    def is_followed_by(self, owner: int | None) -> bool:
        return owner in self._followers

    def add(self, change: Change) -> None:
        for owner in list(self._followers):
            self._tell(owner, change)

    def add_hit(self, owner: int, keys_by_tier: Mapping[str, list[bytes]]) -> None:
        """A follower's hit may be on chunks that were stored before it knew their prompt."""
        for tier, keys in keys_by_tier.items():
            if owner in self._followers:  # until it has been told too much
                self._tell(owner, ChunksStored(tier, keys))

    def take(self, owner: int, namespaces: Sequence[bytes]) -> Changes:
        before, self._followers[owner] = self._followers.get(owner), _Follower(tuple(namespaces))
        return Changes(before.events if before else [], self._pool, is_whole=before is not None)

    def forget(self, owner: int) -> None:
        self._followers.pop(owner, None)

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
