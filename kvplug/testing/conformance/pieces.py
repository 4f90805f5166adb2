"""Cuts values into pieces, as the service passes them to a tier or codec."""

import random
from itertools import pairwise


def cut(value: bytes | bytearray, chance: random.Random) -> list[memoryview]:
    """Views of `value`, which are read-only if it is bytes.

    Half of the time a header and the rest, otherwise random cuts.
    """
    count = chance.choice([0, 1, 2, 40])
    places = [4096] if chance.random() < 0.5 else [chance.randrange(len(value) + 1) for _ in range(count)]
    ends = sorted({0, len(value), *(place for place in places if place < len(value))})
    return [memoryview(value)[start:end] for start, end in pairwise(ends)]
