"""What the service relies on in a backing tier that has reached its size."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvplug.core.tiers import BackingTier
from kvplug.testing.conformance.comparing import assert_equal

_VALUE_BYTES = 32 * 1024


def _keys(name: str, count: int) -> list[bytes]:
    return [bytes(24) + hashlib.sha256(f"{name} {number}".encode()).digest() for number in range(count)]


def _value(key: bytes) -> bytes:
    return random.Random(key).randbytes(_VALUE_BYTES)  # so that a store cannot compress it


def _write_each(tier: BackingTier, keys: Iterable[bytes]) -> list[bool]:
    return [tier.write([key], [[memoryview(_value(key))]])[0] for key in keys]


def _store_prompt(tier: BackingTier, head_first: Sequence[bytes]) -> None:
    tier.touch(head_first)  # as the service does before it writes
    _write_each(tier, head_first)


def _kept(tier: BackingTier, keys: Sequence[bytes]) -> list[bytes]:
    return [key for key, is_there in zip(keys, tier.contains(keys), strict=True) if is_there]


class _LimitedStore:
    """Has at most one tier open."""

    def __init__(self, open_tier: Callable[[int], BackingTier]) -> None:
        self._open_tier = open_tier
        self._tier: BackingTier | None = None

    def start(self, size: int) -> BackingTier:
        self.stop()
        self._tier = self._open_tier(size)
        return self._tier

    def stop(self) -> None:
        tier, self._tier = self._tier, None
        if tier is not None:
            tier.close()


class FullTierSuite:
    """The fixture `open_tier` gives a function from a size in bytes to a `BackingTier` with that limit.

    Within one test, every call opens the same store, which is empty at first. The suite closes each tier.
    """

    size: int = 2 * 1024**2
    """Raise it if the store needs more than half of this for itself."""
    survives_a_restart: bool = True
    evicts_least_recently_used: bool = True
    """Whether the tier evicts in the order of `touch`, with tails before heads. False skips the tests of that order."""

    @pytest.fixture
    def limited_store(self, open_tier: Callable[[int], BackingTier]) -> Iterator[_LimitedStore]:
        """The suite's own wrapper around `open_tier`. Do not override it."""
        limited_store = _LimitedStore(open_tier)
        yield limited_store
        limited_store.stop()

    @property
    def _max_values(self) -> int:
        return self.size // _VALUE_BYTES

    def _assert_within(self, size: int, tier: BackingTier, keys: Sequence[bytes]) -> None:
        kept_bytes = len(_kept(tier, keys)) * _VALUE_BYTES
        assert kept_bytes <= size, "the tier has outgrown its size"
        assert kept_bytes >= size // 4, "the tier has evicted far more than it had to"

    def _skip_unless_ordered(self) -> None:
        if not self.evicts_least_recently_used:
            pytest.skip("the tier has an order of its own")

    def _skip_unless_lasting(self) -> None:
        if not self.survives_a_restart:
            pytest.skip("the tier starts empty")

    def test_a_full_tier_takes_writes(self, limited_store: _LimitedStore) -> None:
        tier, memory = limited_store.start(self.size), bytearray(_VALUE_BYTES)
        for key in _keys("new", 2 * self._max_values):
            assert _write_each(tier, [key]) == [True], "the tier has stopped taking writes"
            assert tier.read([key], [[memoryview(memory)]]) == [_VALUE_BYTES], "the tier has lost its newest value"
            assert_equal(bytes(memory), _value(key))

    def test_it_keeps_to_its_size_under_several_writers(self, limited_store: _LimitedStore) -> None:
        tier, keys = limited_store.start(self.size), _keys("new", 3 * self._max_values)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda start: _write_each(tier, keys[start::4]), range(4)))
        self._assert_within(self.size, tier, keys)

    def test_a_value_larger_than_the_tier_is_refused_and_evicts_nothing(self, limited_store: _LimitedStore) -> None:
        tier, (small, large) = limited_store.start(self.size), _keys("new", 2)
        _write_each(tier, [small])
        assert tier.write([large], [[memoryview(random.Random(0).randbytes(self.size + 1))]]) == [False]
        assert tier.contains([small, large]) == [True, False]

    def test_replacing_deleting_and_clearing_give_the_room_back(self, limited_store: _LimitedStore) -> None:
        tier, (first,) = limited_store.start(self.size), _keys("first", 1)
        _write_each(tier, [first])
        for number in range(4):
            replaced, deleted, cleared = (
                _keys(name, self._max_values // 4) for name in ("a", f"b{number}", f"c{number}")
            )
            _write_each(tier, replaced + deleted)
            tier.delete(deleted)
            _write_each(tier, [b"c" + key[1:] for key in cleared])
            tier.clear(b"c")
        assert tier.contains([first]) == [True], "the tier has evicted although it had room"

    def test_what_it_reports_is_true(self, limited_store: _LimitedStore) -> None:
        tier, keys = limited_store.start(self.size), _keys("new", 2 * self._max_values)
        _write_each(tier, keys)
        kept, usage = _kept(tier, keys), tier.usage()
        assert usage.capacity_bytes in (None, self.size)
        assert usage.chunks in (None, len(kept))
        assert usage.used_bytes is None or len(kept) * _VALUE_BYTES <= usage.used_bytes <= self.size
        if type(tier).evicted is not BackingTier.evicted:
            assert_equal(sorted(tier.evicted()), sorted(set(keys) - set(kept)))
            assert not tier.evicted()

    def test_its_size_counts_what_was_there_before_a_restart(self, limited_store: _LimitedStore) -> None:
        self._skip_unless_lasting()
        old, new = _keys("old", self._max_values), _keys("new", self._max_values // 2)
        _write_each(tier := limited_store.start(self.size), old)
        kept = _kept(tier, old)
        assert_equal(_kept(tier := limited_store.start(self.size), old), kept)
        assert all(_write_each(tier, new)), "the tier has stopped taking writes"
        self._assert_within(self.size, tier, old + new)

    def test_a_chunk_that_is_hit_outlives_those_that_are_not(self, limited_store: _LimitedStore) -> None:
        self._skip_unless_ordered()
        tier, (hit, unused) = limited_store.start(self.size), _keys("old", 2)
        _write_each(tier, [hit, unused])
        for key in _keys("new", 2 * self._max_values):
            tier.touch([hit])
            _write_each(tier, [key])
        assert tier.contains([hit, unused]) == [True, False]

    def test_a_prompt_longer_than_the_tier_keeps_its_head(self, limited_store: _LimitedStore) -> None:
        self._skip_unless_ordered()
        tier, prompt = limited_store.start(self.size), _keys("long", 2 * self._max_values)
        _store_prompt(tier, prompt)
        self._assert_within(self.size, tier, prompt)
        assert_equal(kept := _kept(tier, prompt), prompt[: len(kept)])

    @pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
    def test_a_tail_goes_before_its_head(self, limited_store: _LimitedStore, restarts: bool) -> None:
        self._skip_unless_ordered()
        tier, prompt = limited_store.start(self.size), _keys("prompt", self._max_values // 2)
        _store_prompt(tier, prompt)
        if restarts:
            self._skip_unless_lasting()
            tier = limited_store.start(self.size)
        for key in _keys("new", 2 * self._max_values):
            _write_each(tier, [key])
            assert_equal(kept := _kept(tier, prompt), prompt[: len(kept)])
            if not kept:
                return
        pytest.fail("the oldest prompt was never evicted")
