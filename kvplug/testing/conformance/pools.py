"""What the service relies on in a tier that takes the pool's place."""

import random
from collections.abc import Sequence

from kvplug._native import HostMemory
from kvplug.core.tiers import Location, PoolTier


class _Reading:
    found = b""

    def run(self, memory: HostMemory, chunks: Sequence[Sequence[tuple[int, int]]]) -> None:
        self.found += b"".join(memory.buffer[at : at + length] for extents in chunks for at, length in extents)


class DirectTierSuite:
    """The fixture `tier` gives an empty `PoolTier` of 1 to 16 MiB."""

    def test_whatever_fits_is_allocated_and_keeps_its_bytes(self, tier: PoolTier) -> None:
        chance, live, mover = random.Random(0), dict[Location, bytes](), tier.mover()
        for _ in range(200):
            value = chance.randbytes(chance.randrange(1, tier.capacity // 8))
            footprint = tier.footprint(len(value))
            while sum(map(tier.footprint_of, live)) + footprint > tier.capacity:
                location, reading = chance.choice(list(live)), _Reading()
                mover.move(reading, [location])
                assert reading.found.startswith(live.pop(location))
                tier.free(location)
            location = tier.allocate(footprint)
            assert (location in live, tier.footprint_of(location)) == (False, footprint)
            live[location] = value
            for buffer in tier.buffers(location, len(value)):
                buffer[:], value = value[: len(buffer)], value[len(buffer) :]
            assert not value
