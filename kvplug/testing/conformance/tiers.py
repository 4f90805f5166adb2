"""What the service relies on in a backing tier."""

import gc
import random
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import pytest

from kvplug.client.copiers.staging import Buffer
from kvplug.core.keys import tenant_of
from kvplug.core.tiers import BackingTier, Usage, WorkerReadTier
from kvplug.testing.conformance.comparing import assert_equal
from kvplug.testing.conformance.pieces import cut

_UNTOUCHED = b"\xa5"
_RECOVERY_SECONDS = 60
_LABELS = b"*" * 16, b"*" * 15 + b"+", b"+" + b"*" * 15


def _key(start: bytes = b"", end: bytes = b"") -> bytes:
    return start + end.rjust(56 - len(start), b"\1")


def _listing(tier: BackingTier) -> list[bytes] | None:
    """None if the tier cannot list its keys."""
    return None if type(tier).keys is BackingTier.keys else sorted(tier.keys())


def _can_clear_tenants(tier: BackingTier) -> bool:
    return type(tier).clear_tenant is not BackingTier.clear_tenant


def _write(tier: BackingTier, values: Mapping[bytes, bytes], seed: int = 0) -> None:
    chance = random.Random(seed)
    assert tier.write(list(values), [cut(value, chance) for value in values.values()]) == [True] * len(values)


def _read(tier: BackingTier, keys: Sequence[bytes], room: int = 20_000, seed: int = 0) -> list[bytes | None]:
    chance, memories = random.Random(seed), [bytearray(_UNTOUCHED * room) for _ in keys]
    lengths = tier.read(keys, [cut(memory, chance) for memory in memories])
    assert all(length is None or (type(length) is int and 0 <= length <= room) for length in lengths)
    return [None if n is None else bytes(memory[:n]) for n, memory in zip(lengths, memories, strict=True)]


def _once_it_works(call: Callable[[], Any], is_done: Callable[[Any], bool]) -> Any:
    deadline = time.monotonic() + _RECOVERY_SECONDS
    while True:
        with suppress(Exception):
            if is_done(result := call()):
                return result
        assert time.monotonic() < deadline, "the tier has not recovered from the stop of its store"
        time.sleep(0.05)


class TierSuite:
    """The fixture `tier` gives an empty `BackingTier` with room for 64 MiB. One test closes it."""

    longest_stop_seconds: float = 10
    """How long the store stays stopped if a call waits for it. Make it longer than the tier's own timeout."""

    @pytest.fixture
    def stopped_store(self) -> AbstractContextManager[object]:
        """Override this for a remote store, with a context manager that freezes the store, as SIGSTOP does."""
        return nullcontext()

    def test_absent_keys_are_no_errors(self, tier: BackingTier) -> None:
        keys = [_key(b"a"), _key(b"b")]
        assert (tier.contains(keys), _read(tier, keys)) == ([False, False], [None, None])
        tier.delete(keys)
        tier.touch(keys)
        tier.clear(b"a")
        assert tier.contains(keys) == [False, False]

    def test_empty_batches(self, tier: BackingTier) -> None:
        _write(tier, {_key(): b"kept"})
        assert (tier.contains([]), tier.read([], []), tier.write([], [])) == ([], [], [])
        tier.delete([])
        assert tier.contains([_key()]) == [True]

    @pytest.mark.parametrize("size", [1, 4095, 4096, 4097, 2**16 + 3, 9 * 2**20])
    def test_a_value_comes_back_however_it_is_cut(self, tier: BackingTier, size: int) -> None:
        for seed in range(2 if size > 2**20 else 6):
            value = random.Random(seed).randbytes(size - 1) + b"\0"
            _write(tier, {_key(): value}, seed)
            assert_equal(_read(tier, [_key()], size + seed % 2 * 5000, seed // 2), [value])

    def test_a_value_that_is_too_long_is_cut_off(self, tier: BackingTier) -> None:
        _write(tier, {_key(): (value := random.Random(0).randbytes(9000))})
        for seed, room in enumerate((10, 4096, 5000, 5000, 8999)):
            assert_equal(_read(tier, [_key()], room, seed), [value[:room]])

    def test_a_write_replaces_all_that_was_there(self, tier: BackingTier) -> None:
        for value in b"a" * 9000, b"b" * 10, b"c" * 5000:
            _write(tier, {_key(): value})
            assert_equal(_read(tier, [_key()]), [value])

    def test_buffers_are_not_used_after_the_call(self, tier: BackingTier) -> None:
        memory = bytearray(b"a" * 5000)
        tier.write([_key()], [[memoryview(memory)]])
        memory[:] = bytes(5000)
        assert (tier.read([_key()], [[memoryview(memory)]]), bytes(memory)) == ([5000], b"a" * 5000)
        gc.collect()
        memory.clear()  # raises while a view of it is kept

    def test_no_byte_moves_after_a_call_has_ended(
        self, tier: BackingTier, stopped_store: AbstractContextManager[object]
    ) -> None:
        size, count = 2**18, 8
        old, new = ({_key(start + bytes([n])): start * size for n in range(count)} for start in (b"a", b"b"))
        _write(tier, old)
        assert_equal(_read(tier, list(old), size), list(old.values()))  # so that its connections are open
        into, sources = [bytearray(size) for _ in old], [bytearray(value) for value in new.values()]

        def call_and_reuse(method: Callable[..., object], keys: list[bytes], memories: list[bytearray]) -> None:
            with suppress(Exception):
                method(keys, [[memoryview(memory)[:4096], memoryview(memory)[4096:]] for memory in memories])
            for memory in memories:
                memory[:] = _UNTOUCHED * size  # as its next owner would

        with ThreadPoolExecutor(2) as threads, stopped_store:
            calls = (tier.read, list(old), into), (tier.write, list(new), sources)
            wait([threads.submit(call_and_reuse, *call) for call in calls], self.longest_stop_seconds)

        # Transfers that were left running get the time of these calls, and a little more, to arrive.
        _once_it_works(lambda: _read(tier, list(old), size), lambda values: values == list(old.values()))
        time.sleep(0.1)
        written = _once_it_works(lambda: _read(tier, list(new), size), bool)
        late_reads = sum(memory != _UNTOUCHED * size for memory in into)
        assert not late_reads, "bytes landed in a read's buffers after the call had ended"
        late_writes = sum(value not in (None, b"b" * size) for value in written)
        assert not late_writes, "a write took bytes from its buffers after the call had ended"

    def test_every_byte_of_a_key_counts_and_none_is_special(self, tier: BackingTier) -> None:
        odd = [b"\0", b"/", b"../", b"*", b"{", b"a", b"A", b"\n", b"\xfe", b"\xff"]
        keys = [*(_key(start) for start in odd), *(_key(end=end) for end in odd), _key(bytes(30)), _key(bytes(31))]
        keys += [_key(b"\1" * at + b"\2") for at in range(56)] + [_key()]
        _write(tier, {key: key for key in keys})
        assert_equal(_read(tier, keys), keys)

    def test_answers_are_in_the_order_of_a_large_batch(self, tier: BackingTier) -> None:
        keys = [_key(end=number.to_bytes(2, "little")) for number in random.Random(0).sample(range(1000), 150)]
        _write(tier, values := {key: key for key in keys[::3]})
        keys.append(keys[0])
        assert_equal(tier.contains(keys), [key in values for key in keys])
        assert_equal(_read(tier, keys), [*map(values.get, keys)])

    @pytest.mark.parametrize("beginning", [b"", b"a", b"ab", b"*", b"\xff"])
    def test_clear_takes_the_keys_with_its_prefix_and_no_others(self, tier: BackingTier, beginning: bytes) -> None:
        keys = [_key(start) for start in (b"ab", b"ac", b"b", b"bab", b"*", b"\xff\xff", b"\x06\x10")]
        _write(tier, dict.fromkeys(keys, b"value"))
        count = tier.clear(beginning)
        if _can_clear_tenants(tier):  # the first release asked for no result
            assert count in (None, sum(key.startswith(beginning) for key in keys))
        assert tier.contains(keys) == [not key.startswith(beginning) for key in keys]

    def test_a_models_prefix_counts_to_its_last_byte(self, tier: BackingTier) -> None:
        _write(tier, dict.fromkeys(keys := [_key(b"modelone"), _key(b"modelonf")], b"value"))
        tier.clear(b"modelone")
        assert tier.contains(keys) == [False, True]

    def test_more_keys_than_a_page_of_a_listing_has(self, tier: BackingTier) -> None:
        keys = [_key(end=number.to_bytes(2, "little")) for number in range(1250)]
        _write(tier, dict.fromkeys(keys, b"value"))
        tier.delete(keys[:200])
        assert not any(tier.contains(keys[:200]))
        if (listed := _listing(tier)) is not None:
            assert_equal(listed, sorted(keys[200:]))
        tier.clear(b"\1")
        assert not any(tier.contains(keys[200:]))

    def test_every_byte_of_a_tenants_key_counts(self, tier: BackingTier) -> None:
        """A tier without `clear_tenant` never gets such a key, so it passes this test and the next two."""
        if not _can_clear_tenants(tier):
            return
        keys = [_key(), *((b"\1" * at + b"\2").ljust(72, b"\1") for at in range(72)), b"\1" * 72]
        _write(tier, {key: key for key in keys})
        tier.touch(keys)
        tier.delete(keys[-1:])
        assert_equal(_read(tier, keys), [*keys[:-1], None])
        if (listed := _listing(tier)) is not None:
            assert_equal(listed, sorted(keys[:-1]))
        tier.clear(b"\1" * 8)
        assert tier.contains(keys) == [not key.startswith(b"\1" * 8) for key in keys]

    @pytest.mark.parametrize("beginning", [b"", b"modelone"])
    @pytest.mark.parametrize("tenant", [_LABELS[0].hex(), ""], ids=["a tenant", "no tenant"])
    def test_clear_tenant_takes_that_tenants_keys_with_its_prefix_and_no_others(
        self, tier: BackingTier, tenant: str, beginning: bytes
    ) -> None:
        if not _can_clear_tenants(tier):
            return
        # Some have the tenant's label where no label is.
        starts = b"modelone", b"modelonf", b"modelone" + b"*" * 32
        keys = [_key(start, end) + label for start in starts for end in (b"", b"*" * 16) for label in (b"", *_LABELS)]
        _write(tier, dict.fromkeys(keys, b"value"))
        kept = [not key.startswith(beginning) or tenant_of(key) != tenant for key in keys]
        assert tier.clear_tenant(beginning, tenant) in (None, kept.count(False))
        assert_equal(tier.contains(keys), kept)
        assert tier.clear_tenant(beginning, tenant) in (None, 0)

    def test_clear_tenant_among_more_keys_than_a_page_of_a_listing_has(self, tier: BackingTier) -> None:
        if not _can_clear_tenants(tier):
            return
        keys = [_key(end=number.to_bytes(2, "little")) + _LABELS[number % 10 == 0] for number in range(1250)]
        _write(tier, dict.fromkeys(keys, b"value"))
        tier.delete(keys[1:6])
        assert tier.clear_tenant(b"\1", _LABELS[0].hex()) in (None, 1120)
        assert_equal(tier.contains(keys), [number % 10 == 0 for number in range(1250)])

    def test_headers_alone_can_be_read(self, tier: BackingTier) -> None:
        values = {_key(bytes([size % 251])): random.Random(size).randbytes(size) for size in (7, 4096, 4097, 2**19)}
        _write(tier, values)
        headers = [bytearray(4096) for _ in range(len(values) + 1)]
        lengths = tier.read([_key(b"absent"), *values], [[memoryview(header)] for header in headers])
        assert lengths == [None, 7, 4096, 4096, 4096]
        found = [bytes(header[:length]) for header, length in zip(headers[1:], lengths[1:], strict=True)]
        assert_equal(found, [value[:4096] for value in values.values()])

    def test_it_agrees_with_a_dict(self, tier: BackingTier) -> None:
        chance, expected = random.Random(0), dict[bytes, bytes]()
        keys = [_key(bytes([number % 3, number])) for number in range(9)]
        for seed in range(40):
            some, action = chance.sample(keys, 3), chance.choice(["write", "write", "delete", "touch", "clear"])
            if action == "write":
                _write(tier, values := {key: chance.randbytes(chance.randrange(1, 9000)) for key in some}, seed)
                expected |= values
            elif action == "delete":
                tier.delete(some)
                expected = {key: value for key, value in expected.items() if key not in some}
            elif action == "clear":
                tier.clear(some[0][:1])
                expected = {key: value for key, value in expected.items() if key[0] != some[0][0]}
            else:
                tier.touch(some)
            assert tier.contains(keys) == [key in expected for key in keys]
            assert_equal(_read(tier, keys, seed=seed), [*map(expected.get, keys)])

    def test_threads_see_only_whole_values(self, tier: BackingTier) -> None:
        values = [bytes([number]) * (2**18 + number) for number in range(4)]
        _write(tier, {_key(): values[0]})

        def work(number: int) -> None:
            for seed in range(25):
                chance, both = random.Random(seed), [values[number], values[number][:seed] + b"."]
                written = tier.write([_key(), _key(bytes([9, number]))], [cut(value, chance) for value in both])
                assert written in ([True, True], [False, True])  # it may yield to another thread's write
                shared, own = _read(tier, [_key(), _key(bytes([9, number]))], 2**19, seed)
                # The shared key may be absent while another thread replaces it.
                assert (shared is None or shared in values, own) == (True, values[number][:seed] + b".")
                asked = [_key(b"absent")] * number + [_key(bytes([9, number]))]
                assert tier.contains(asked) == [False] * number + [True]

        with ThreadPoolExecutor(len(values)) as threads:
            list(threads.map(work, range(len(values))))
        assert _read(tier, [_key()], 2**19)[0] in values

    def test_the_optional_methods(self, tier: BackingTier) -> None:
        tier.register_memory(memoryview(bytearray(4096)))
        _write(tier, {_key(b"a"): b"1", _key(b"b"): b"2", _key(b"c"): b"3"})
        tier.delete([_key(b"b")])
        assert isinstance(tier.usage(), Usage)
        if (listed := _listing(tier)) is not None:
            assert_equal(listed, [_key(b"a"), _key(b"c")])
        assert list(tier.evicted()) == []
        if isinstance(tier, WorkerReadTier):
            _check_staging(tier)
        tier.close()


def _check_staging(tier: WorkerReadTier) -> None:
    tier.prepare("cpu")
    buffer, header, value = Buffer.on_host(5000), Buffer.on_host(4096).view, random.Random(0).randbytes(9096)
    assert header is not None
    assert buffer.view is not None
    assert tier.read_staged(_key(), header, buffer, 5000) is None
    _write(tier, {_key(): value})
    assert tier.read_staged(_key(), header, buffer, 5000) == len(value)
    assert tier.write_staged(_key(b"copy"), header, buffer, 5000)
    assert (_read(tier, [_key(b"copy")]), bool(tier.describe())) == ([value], True)
    tier.forget(buffer)
