"""Which tier the chunks of a hit or a load come from."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Sources:
    pool: str = ""
    """The name of the pool's tier."""
    backing: dict[int, str] = field(default_factory=dict)
    """Maps a chunk's position in the prompt to the backing tier that it came from. Other chunks were in the pool."""

    def add(self, later: "Sources") -> None:
        """Adds a later lookup's sources.

        A chunk that an earlier lookup has fetched into the pool still counts for its backing tier.
        """
        self.pool = later.pool or self.pool
        self.backing.update(later.backing)

    def tokens_by_tier(self, start: int, end: int, chunk_tokens: int) -> dict[str, int]:
        """Counts the tokens [start, end) by the tier that they came from."""
        tokens: Counter[str] = Counter({self.pool: end - start})
        for chunk, tier in self.backing.items():
            if (part := min(end, (chunk + 1) * chunk_tokens) - max(start, chunk * chunk_tokens)) > 0:
                tokens[self.pool] -= part
                tokens[tier] += part
        return dict(+tokens)

    def of_chunks(self, chunks: Iterable[int], chunk_tokens: int) -> dict[str, int]:
        """Like `tokens_by_tier`, for whole chunks that need not be consecutive."""
        counts = Counter(self.backing.get(chunk, self.pool) for chunk in chunks)
        return {tier: count * chunk_tokens for tier, count in counts.items()}
