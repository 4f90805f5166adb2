"""What `SizeLimit` needs of the tier that it wraps."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kvplug.core.tiers import BackingTier


class ListedValue(NamedTuple):
    key: bytes
    size: int
    """In bytes."""
    used_at_ns: int = 0
    """The time that `record_uses` last gave for this key, or else the time of its write, or 0."""


class ListedTier(BackingTier):
    """A backing tier that can list what it has, so that a `SizeLimit` can take over after a restart."""

    @abstractmethod
    def list_values(self) -> Iterable[ListedValue]:
        """Yield every value in the tier, in any order. Called at the start, and by `keys` while other calls go on."""

    def record_uses(self, used_at_ns: Mapping[bytes, int]) -> None:
        """Optional. Store these times of last use, for `list_values` to report. Ignore keys that are absent.

        The times are nanoseconds since 1970, and those of a prompt's chunks differ by one nanosecond. Without this
        method, a restart forgets which chunks were hit, and which are a prompt's head.
        """

    def keys(self) -> Iterable[bytes]:
        return (value.key for value in self.list_values())
