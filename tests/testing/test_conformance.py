"""The built-in plugins pass the suites, and the suites catch plugins that are broken."""

import hashlib
import inspect
import itertools
import threading
import time
import zlib
from contextlib import closing, contextmanager, nullcontext

import pytest

import kvplug
from kvplug.builtin.lru import LeastRecentlyUsed
from kvplug.cli.kit import survey
from kvplug.config import Choice
from kvplug.plugins import Kind, Plugins
from kvplug.testing.conformance import CodecSuite, DirectTierSuite, EvictionPolicySuite, HasherSuite, TierSuite


def installed(kind):
    @pytest.fixture(params=[plugin["name"] for plugin in survey() if str(kind) in plugin["offers"]])
    def each(self, request):
        return Plugins().create(kind, Choice(request.param, {}))

    return each


class TestCodecs(CodecSuite):
    codec = installed(Kind.CODEC)


class TestHashers(HasherSuite):
    hasher = installed(Kind.HASHER)


class TestPolicies(EvictionPolicySuite):
    policy = installed(Kind.EVICTION_POLICY)


class TestTiersInAFolder(TierSuite):
    @pytest.fixture(params=["mock", "disk", "gds"])
    def tier(self, request, tmp_path):
        options = {"path": tmp_path} | ({} if request.param == "mock" else {"size": "64MiB"})
        with closing(Plugins().create(Kind.TIER, Choice(request.param, options))) as tier:
            yield tier


class TestThePool(DirectTierSuite):
    @pytest.fixture
    def tier(self):
        with closing(Plugins().create(Kind.TIER, Choice("cpu", {"size": "1MiB"}))) as tier:
            yield tier


def passes(suite, make):
    for name, test in inspect.getmembers(suite(), inspect.ismethod):
        cases = [mark.args[1] for mark in getattr(test, "pytestmark", ())]
        if "stopped_store" in inspect.signature(test).parameters:
            cases = [[nullcontext()]]
        for arguments in itertools.product(*cases) if name.startswith("test_") else ():
            try:
                test(make(), *arguments)
            except (AssertionError, KeyError, ValueError, IndexError, TypeError, BufferError):
                return False
    return True


class Sound(kvplug.BackingTier):
    def __init__(self):
        self.values = {}

    def contains(self, keys):
        return [self.name(key) in self.values for key in keys]

    def read(self, keys, into):
        return [self.fill(self.values.get(self.name(key)), buffers) for key, buffers in zip(keys, into, strict=True)]

    def write(self, keys, values):
        for key, value in zip(keys, values, strict=True):
            self.put(self.name(key), value)
        return [True] * len(keys)

    def delete(self, keys):
        for key in keys:
            self.values.pop(self.name(key), None)

    def clear(self, prefix):
        Sound.delete(self, [key for key in self.values if key.startswith(prefix)])

    def name(self, key):
        return key

    def put(self, name, value):
        self.values[name] = b"".join(value)

    def fill(self, value, buffers):
        if value is None:
            return None
        at = 0
        for buffer in buffers:
            piece = value[at : at + len(buffer)]
            buffer[: len(piece)], at = piece, at + len(piece)
        return at


def write_in_pieces(self, name, value):
    self.values[name] = b""
    for piece in value:
        time.sleep(0.0005)
        self.values[name] += piece


BROKEN_TIERS = {
    "claims everything": {"contains": lambda _, keys: [True] * len(keys)},
    "sorts its answers": {"contains": lambda self, keys: Sound.contains(self, sorted(keys))},
    "answers once for equal keys": {"contains": lambda self, keys: Sound.contains(self, dict.fromkeys(keys))},
    "answers at most 100": {"contains": lambda self, keys: Sound.contains(self, keys[:100])},
    "reads 0 for absent": {"fill": lambda self, value, buffers: Sound.fill(self, value or b"", buffers)},
    "fills one buffer": {"fill": lambda self, value, buffers: Sound.fill(self, value, buffers[:1])},
    "reports the room": {"fill": lambda self, v, buffers: Sound.fill(self, v, buffers) and sum(map(len, buffers))},
    "reports the whole length": {"fill": lambda self, value, buffers: Sound.fill(self, value, buffers) and len(value)},
    "keeps one piece": {"put": lambda self, name, value: Sound.put(self, name, value[:1])},
    "strips zeros": {"put": lambda self, name, value: Sound.put(self, name, [b"".join(value).rstrip(b"\0")])},
    "cuts large values": {"put": lambda self, name, value: Sound.put(self, name, [b"".join(value)[: 2**23]])},
    "never replaces": {"put": lambda self, name, value: self.values.setdefault(name, b"".join(value))},
    "keeps the caller's buffer": {"put": lambda self, n, v: self.values.update({n: b"".join(v) if v[1:] else v[0]})},
    "shows half a write": {"put": write_in_pieces},
    "shortens keys": {"name": lambda _, key: key[:32]},
    "folds case": {"name": lambda _, key: key.lower()},
    "deletes nothing": {"delete": lambda *_: None},
    "raises on an absent key": {"delete": lambda self, keys: [self.values.pop(key) for key in keys]},
    "clears everything": {"clear": lambda self, _: self.values.clear()},
    "clears by substring": {"clear": lambda self, prefix: self.delete([key for key in self.values if prefix in key])},
    "clears by two bytes": {"clear": lambda self, prefix: Sound.clear(self, prefix[:2])},
    "clears one page": {"clear": lambda self, p: self.delete([key for key in self.values if key.startswith(p)][:1000])},
    "deletes ten": {"delete": lambda self, keys: Sound.delete(self, keys[:10])},
    "ignores a byte of the key": {"name": lambda _, key: key[:40] + b"\1" + key[41:]},
    "keeps four pieces": {"put": lambda self, name, value: Sound.put(self, name, value[:4])},
    "keeps a view of the pool": {
        "fill": lambda self, v, into: setattr(self, "kept", into) or Sound.fill(self, v, into)
    },
    "evicts None": {"evicted": lambda _: None},
    "lists nothing": {"keys": lambda _: []},
}


@pytest.mark.parametrize("flaw", [None, *BROKEN_TIERS])
def test_the_tier_suite_catches(flaw):
    assert passes(TierSuite, type("Tier", (Sound,), BROKEN_TIERS.get(flaw, {}))) == (flaw is None)


class Stoppable(Sound):
    """While its store is stopped, the methods in `abandons` give up and leave their transfer to finish later."""

    def __init__(self, abandons, waits):
        super().__init__()
        self.abandons, self.waits, self.running, self.left_behind = abandons, waits, threading.Event(), []
        self.running.set()

    @contextmanager
    def stopped(self):
        self.running.clear()
        yield
        self.running.set()
        for transfer in self.left_behind:
            transfer()

    def read(self, keys, into):
        return self.transfer("read", lambda: Sound.read(self, keys, into))

    def write(self, keys, values):
        return self.transfer("write", lambda: Sound.write(self, keys, values))

    def transfer(self, method, move):
        if self.running.wait(None if self.waits else 0):
            return move()
        if method in self.abandons:
            self.left_behind.append(move)
        raise TimeoutError


@pytest.mark.parametrize(
    ("abandons", "waits", "complaint"),
    [([], False, None), ([], True, None), (["read"], False, "bytes landed"), (["write"], False, "a write took bytes")],
    ids=["cancels", "blocks", "reads late", "writes late"],
)
def test_the_tier_suite_catches_bytes_that_move_after_a_failed_call(abandons, waits, complaint):
    suite, tier = TierSuite(), Stoppable(abandons, waits)
    if waits:
        suite.longest_stop_seconds = 0.1
    with pytest.raises(AssertionError, match=complaint) if complaint else nullcontext():
        suite.test_no_byte_moves_after_a_call_has_ended(tier, tier.stopped())


class Deflate(kvplug.Codec):
    change = staticmethod(bytes)

    def encode(self, chunk, dtype, into):
        packed = zlib.compress(self.change(b"".join(chunk)), 1)
        return Sound.fill(self, packed, [into]) if len(packed) < len(into) else None

    def decode(self, encoded, into):
        Sound.fill(self, zlib.decompress(encoded), into)


@pytest.mark.parametrize(
    ("change", "sound"),
    [(bytes, True), (lambda v: v.replace(b"\xff\x7f", b"\xc0\x7f"), False), (lambda v: v[: len(v) // 2 * 2], False)],
    ids=["sound", "one NaN for another", "whole values only"],
)
def test_the_codec_suite_catches(change, sound):
    assert passes(CodecSuite, type("Codec", (Deflate,), {"change": staticmethod(change)})) == sound


@pytest.mark.parametrize(
    "hasher",
    [
        lambda data: hashlib.sha1(data).digest(),
        lambda data: hashlib.sha256(data[:1024]).digest(),
        lambda data: zlib.crc32(data).to_bytes(32, "little"),
        lambda data, state=hashlib.sha256(): (state.update(data), state.digest())[1],  # noqa: B008
    ],
    ids=["short", "reads the start", "padded", "remembers"],
)
def test_the_hasher_suite_catches(hasher):
    assert not passes(HasherSuite, lambda: hasher)


@pytest.mark.parametrize(
    "flaw",
    [
        {"touch": lambda self, keys: LeastRecentlyUsed.touch(self, keys[::-1])},
        {"discard": lambda *_: None},
        {"victims": lambda self: itertools.islice(self._oldest_first, 20)},
        {"victims": lambda self: (self._oldest_first.popitem(False)[0] for _ in list(self._oldest_first))},
    ],
    ids=["heads first", "never forgets", "names only some", "evicts by naming"],
)
def test_the_policy_suite_catches(flaw):
    assert not passes(EvictionPolicySuite, type("Policy", (LeastRecentlyUsed,), flaw))
