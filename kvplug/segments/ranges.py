"""Which tokens of a prompt are segments, which of those are loaded, and which are left to compute."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from kvplug.core.errors import InputError, as_int


def checked_segments(segments: Any, tokens: int) -> list[range]:
    """Checks (start, end) pairs for a prompt of `tokens` tokens, and returns them as ranges in the prompt's order."""
    if not _is_list(segments):
        raise InputError(f"segments must be a list of [start, end] pairs, not {segments!r:.80}")
    checked = []
    for segment in segments:
        bounds = [as_int(bound) for bound in segment] if _is_list(segment) else []
        if len(bounds) != 2 or bounds[0] is None or bounds[1] is None:
            raise InputError(f"a segment must be a pair of integers, [start, end], not {segment!r:.80}")
        start, end = bounds[0], bounds[1]
        if start < 0 or end > tokens:
            raise InputError(f"the segment [{start}, {end}] is out of range: the prompt has {tokens} tokens")
        if start >= end:
            raise InputError(f"the segment [{start}, {end}] is empty: its end must come after its start")
        checked.append(range(start, end))
    checked.sort(key=lambda segment: segment.start)
    for first, second in pairwise(checked):
        if second.start < first.stop:
            raise InputError(f"the segments [{first.start}, {first.stop}] and [{second.start}, {second.stop}] overlap")
    return checked


def marked_segments(tokens: Sequence[int], marker: int) -> list[range]:
    """The ranges of tokens between each marker and the next."""
    if marker not in tokens:
        return []
    places = [place for place, token in enumerate(tokens) if token == marker]
    return [range(first + 1, second) for first, second in pairwise(places) if second > first + 1]


def part_to_load(segment: range, *, cached: int, recomputed: int, prefix: int, tokens: int) -> range:
    """The tokens to load of a segment whose first `cached` tokens are cached. The range may be empty.

    It leaves out the segment's first `recomputed` tokens, and the last of the prompt's `tokens`, whose logits are
    needed. It also leaves out the prompt's first `prefix` tokens, which the engine already has exactly.
    """
    return range(max(segment.start + recomputed, prefix), min(segment.start + cached, segment.stop, tokens - 1))


def gaps(start: int, loaded: Iterable[range]) -> list[range]:
    """The ranges between `start` and the last loaded range that no loaded range covers. The engine computes them."""
    found = []
    for part in filter(None, loaded):
        if part.start > start:
            found.append(range(start, part.start))
        start = part.stop
    return found


def _is_list(value: Any) -> bool:
    is_scalar_array = getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not (isinstance(value, str | bytes | Mapping) or is_scalar_array)
