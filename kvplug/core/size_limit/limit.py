"""Keeps a tier within a size."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Sequence

from kvplug.core.errors import ConfigError
from kvplug.core.size_limit.ledger import Ledger
from kvplug.core.size_limit.listed import ListedTier, ListedValue
from kvplug.core.sizes import format_size
from kvplug.core.tiers import BackingTier, Buffers, Usage

_MIN_BYTES = 64 * 1024
_MAX_UNREPORTED_EVICTIONS = 2**17


class SizeLimit(BackingTier):
    """Wraps a tier, and keeps the bytes of its values within `size`.

    It evicts the least recently used chunks, tails before heads, and refuses a chunk that is older than those it would
    evict. Any thread may call it, and it holds no lock while it calls the tier. The tier gets one key in each write,
    and never two writes or deletes of one key at a time. Values that other processes write are counted only from the
    next start.
    """

    def __init__(self, tier: ListedTier, size: int) -> None:
        if size < _MIN_BYTES:
            raise ConfigError(f"a size of {format_size(size)} holds nothing; give a unit, as in '200GiB'")
        self.default_codec = tier.default_codec
        self._tier, self._size = tier, int(size)
        self._ledger = Ledger(map(ListedValue._make, tier.list_values()))
        self._evicted: deque[bytes] = deque(maxlen=_MAX_UNREPORTED_EVICTIONS)
        self._changed = threading.Condition()
        self._busy: set[bytes] = set()  # being written or deleted
        self._is_clearing = False

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return self._tier.contains(keys)

    def read(self, keys: Sequence[bytes], into: Sequence[Buffers]) -> list[int | None]:
        return self._tier.read(keys, into)

    def write(self, keys: Sequence[bytes], values: Sequence[Buffers]) -> list[bool]:
        with self._changed:
            times = self._ledger.take_write_times(keys)
        written = [
            self._write_one(ListedValue(key, sum(map(len, buffers)), used_at_ns), buffers)
            for key, buffers, used_at_ns in zip(keys, values, times, strict=True)
        ]
        self._record_uses(keys)
        return written

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_free(keys))
            self._busy.update(keys)
        try:
            self._tier.delete(keys)
            with self._changed:
                for key in keys:
                    self._ledger.remove(key)
        finally:
            self._release(keys)

    def clear(self, prefix: bytes) -> int | None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_clearing)
            self._is_clearing = True
            self._changed.wait_for(lambda: not self._busy)
        try:
            count = self._tier.clear(prefix)
            with self._changed:
                for key in [key for key in self._ledger.values if key.startswith(prefix)]:
                    self._ledger.remove(key)
            return count
        finally:
            with self._changed:
                self._is_clearing = False
                self._changed.notify_all()

    def touch(self, keys: Sequence[bytes]) -> None:
        with self._changed:
            self._ledger.touch(keys)
        self._record_uses(keys)

    def keys(self) -> Iterable[bytes]:
        # From the tier, so that an erasure also finds what other processes have written.
        return self._tier.keys()

    def usage(self) -> Usage:
        with self._changed:
            return Usage(capacity_bytes=self._size, used_bytes=self._ledger.used_bytes, chunks=len(self._ledger.values))

    def evicted(self) -> list[bytes]:
        with self._changed:
            keys = [key for key in dict.fromkeys(self._evicted) if key not in self._ledger.values]
            self._evicted.clear()
        return keys

    def check_settings(self) -> Sequence[tuple[str, str]]:
        return self._tier.check_settings()

    def register_memory(self, pool: memoryview) -> None:
        self._tier.register_memory(pool)

    def share_pool(self, pool: memoryview, descriptor: int) -> None:
        self._tier.share_pool(pool, descriptor)

    def close(self) -> None:
        self._tier.close()

    def _write_one(self, new: ListedValue, buffers: Buffers) -> bool:
        with self._changed:
            if (victims := self._wait_for_victims(new)) is None:
                return False
            claimed = {new.key, *(victim.key for victim in victims)}
            self._busy |= claimed
            for victim in victims:
                self._ledger.remove(victim.key)
            # The victims still take their room, so no other write may have it yet.
            self._ledger.put(new._replace(size=max(new.size, sum(victim.size for victim in victims))))
        try:
            if victims:
                self._evict(victims, new)
            # If this raises, the value stays in the ledger, since the tier may have kept it.
            (is_written,) = self._tier.write([new.key], [buffers])
            if not is_written:
                with self._changed:
                    self._ledger.remove(new.key)
            return is_written
        finally:
            self._release(claimed)

    def _wait_for_victims(self, new: ListedValue) -> list[ListedValue] | None:
        """The values to evict before `new` is written, or None to refuse the write. The caller holds the lock."""
        while new.size <= self._size:
            self._changed.wait_for(lambda: self._is_free([new.key]))
            # An old value of the key goes first, or both would take room during the write.
            victims = [old] if (old := self._ledger.values.get(new.key)) else []
            missing_bytes = self._ledger.used_bytes + new.size - self._size - (old.size if old else 0)
            is_worth_waiting = False
            with self._ledger.oldest_first() as values:
                while missing_bytes > 0 and (value := next(values, None)) and value.used_at_ns <= new.used_at_ns:
                    if value.key in self._busy:
                        is_worth_waiting = True
                    elif value.key != new.key:
                        victims.append(value)
                        missing_bytes -= value.size
            if missing_bytes <= 0:
                return victims
            if not is_worth_waiting:
                break
            self._changed.wait()
        return None

    def _evict(self, victims: list[ListedValue], new: ListedValue) -> None:
        try:
            self._tier.delete([victim.key for victim in victims])
        except BaseException:
            with self._changed:
                self._ledger.remove(new.key)
                for victim in victims:
                    self._ledger.put(victim)
            raise
        with self._changed:
            self._ledger.put(new)
            self._evicted.extend(victim.key for victim in victims if victim.key != new.key)

    def _record_uses(self, keys: Sequence[bytes]) -> None:
        with self._changed:
            values = self._ledger.values
            times = {key: values[key].used_at_ns for key in keys if key in values}
        if times:
            self._tier.record_uses(times)

    def _is_free(self, keys: Collection[bytes]) -> bool:
        return not self._is_clearing and self._busy.isdisjoint(keys)

    def _release(self, keys: Collection[bytes]) -> None:
        with self._changed:
            self._busy.difference_update(keys)
            self._changed.notify_all()
