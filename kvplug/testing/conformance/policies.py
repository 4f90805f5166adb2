"""What the index relies on in an eviction policy."""

import random
from itertools import islice

from kvplug.core.eviction import EvictionPolicy


def _keys(*prompt: int) -> list[bytes]:
    """A prompt's keys. Each depends on all the tokens up to it."""
    return [bytes(24) + random.Random(str(prompt[: end + 1])).randbytes(32) for end in range(len(prompt))]


def _victims(policy: EvictionPolicy) -> list[bytes]:
    return list(islice(policy.victims(), 10_000))


class EvictionPolicySuite:
    """The fixture `policy` gives a new `EvictionPolicy`."""

    def test_it_begins_empty(self, policy: EvictionPolicy) -> None:
        assert _victims(policy) == []

    def test_a_tail_goes_before_its_head(self, policy: EvictionPolicy) -> None:
        for _ in range(2):
            policy.touch(keys := _keys(*range(10)))
            assert _victims(policy) == keys[::-1]

    def test_naming_a_victim_does_not_evict_it(self, policy: EvictionPolicy) -> None:
        policy.touch(keys := _keys(1, 2, 3))
        next(policy.victims())
        assert sorted(_victims(policy)) == sorted(_victims(policy)) == sorted(keys)

    def test_its_victims_are_the_cached_chunks_once_each(self, policy: EvictionPolicy) -> None:
        chance, cached = random.Random(0), set[bytes]()
        for _ in range(600):
            policy.touch(keys := _keys(*chance.choices(range(3), k=chance.randint(1, 7))))
            cached.update(keys)
            # The first victim may be in use and so be skipped, and a clear may remove any chunk.
            leaving = _victims(policy)[chance.randrange(2) :][: max(len(cached) - 40, 0)]
            for key in {*leaving, *chance.sample(sorted(cached), chance.random() < 0.1)}:
                policy.discard(key)
                cached.remove(key)
            assert sorted(_victims(policy)) == sorted(cached)
