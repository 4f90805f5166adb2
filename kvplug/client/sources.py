"""Which tier the chunks of a hit or a load come from."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Sources:
    pool: str = ""
    backing: dict[int, str] = field(default_factory=dict)
    """By position in the prompt, the chunks that a backing tier has given. The others were in the pool."""

    def add(self, later: "Sources") -> None:
        """A later lookup finds in the pool what an earlier one has fetched, which still counts for that tier."""
        self.pool = later.pool or self.pool
        self.backing.update(later.backing)

    def tokens_by_tier(self, start: int, end: int, chunk_tokens: int) -> dict[str, int]:
        """Of the tokens [start, end)."""
        tokens: Counter[str] = Counter({self.pool: end - start})
        for chunk, tier in self.backing.items():
            if (part := min(end, (chunk + 1) * chunk_tokens) - max(start, chunk * chunk_tokens)) > 0:
                tokens[self.pool] -= part
                tokens[tier] += part
        return dict(+tokens)

    def of_chunks(self, chunks: Iterable[int], chunk_tokens: int) -> dict[str, int]:
        """As `tokens_by_tier`, for whole chunks that need not follow one another."""
        counts = Counter(self.backing.get(chunk, self.pool) for chunk in chunks)
        return {tier: count * chunk_tokens for tier, count in counts.items()}
