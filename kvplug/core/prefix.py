"""Where a hit may end."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from kvplug.core.layout import Layout


def restorable_ends(
    parts: Iterable[tuple[Layout, Sequence[object]]], start: int, chunk_tokens: int, offset: int = 0
) -> list[int]:
    """The token positions after `start`, in rising order, at which a hit can end.

    Each of `parts` is one shard: its layout, and for each chunk of the prompt a value that is true if the chunk is
    cached. The first value is for the chunk at token `offset`.
    """
    first = (start - offset) // chunk_tokens
    stop: int | None = None
    trailing = []
    for layout, cached in parts:
        limit = len(cached)
        if layout.kind != "full":
            trailing.append((layout, cached))
        elif not all(cached[first:]):
            limit = next(chunk for chunk in range(first, limit) if not cached[chunk])
        stop = limit if stop is None else min(stop, limit)

    ends = list(range(offset + (first + 1) * chunk_tokens, offset + (stop or 0) * chunk_tokens + 1, chunk_tokens))
    for layout, cached in trailing:
        # runs[n]: how many cached chunks in a row lie just before chunk n.
        runs = list(accumulate(cached, lambda run, present: run + 1 if present else 0, initial=0))
        ends = [
            end
            for end in ends
            if runs[(end - offset) // chunk_tokens] >= len(layout.needed_chunks(start, end, chunk_tokens))
        ]
    return ends


def longest_end(
    parts: Iterable[tuple[Layout, Sequence[object]]], start: int, chunk_tokens: int, offset: int = 0
) -> int:
    """The last of `restorable_ends`, or `start` if there is none."""
    ends = restorable_ends(parts, start, chunk_tokens, offset)
    return ends[-1] if ends else start
