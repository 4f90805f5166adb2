"""Simulates LRU beside the learned order, to notice when the traffic has changed and LRU would do better."""

from collections import OrderedDict
from collections.abc import Sequence

from kvplug.builtin.reuse.history import leading

# LRU's lead counts as real once it exceeds both this many prompts' worth of hits and this share of the cache.
_LEAD_IN_PROMPTS, _LEAD_SHARE = 8, 0.02


class ShadowLru:
    """Once LRU leads, it decides evictions until the cache has turned over.

    That time doubles whenever it leads again.
    """

    def __init__(self) -> None:
        self._oldest_first: OrderedDict[bytes, None] = OrderedDict()
        self._lead = 0
        self._requests_left = 0.0
        self._turnovers = 1
        self._gain = 0  # the learned order's lead in hits since LRU last took charge

    @property
    def is_in_charge(self) -> bool:
        return self._requests_left > 0

    def score(self, digests: Sequence[bytes], hits: int, cached: int, mean_chunks: float) -> bool:
        """Compares one request's real hits with LRU's. Returns whether LRU takes charge now."""
        order = self._oldest_first
        while len(order) > cached:
            order.popitem(last=False)
        its_hits = leading(digests, order)
        for digest in reversed(digests):
            order[digest] = None
            order.move_to_end(digest)
        self._gain += hits - its_hits
        if self.is_in_charge:
            self._requests_left -= 1
            return False
        self._lead = max(self._lead + its_hits - hits, 0)
        if self._lead <= max(_LEAD_IN_PROMPTS * mean_chunks, _LEAD_SHARE * cached):
            return False
        self._turnovers = 1 if self._gain > 0 else 2 * self._turnovers
        self._lead, self._requests_left, self._gain = 0, self._turnovers * cached / mean_chunks, 0
        return True
