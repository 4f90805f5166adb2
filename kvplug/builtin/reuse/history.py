"""The prompts that were seen lately, cached or not, and the traits of their chunks."""

from collections import Counter, OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from kvplug.builtin.reuse.hazards import Hazards, Kind

_MIN_REMEMBERED, _REMEMBERED_FOR_EACH_CACHED = 2**16, 4
# A fit goes through all visits. Fitting less often as they grow keeps the cost per request constant.
_VISITS_FOR_EACH_REQUEST, _MIN_REQUESTS_A_FIT = 64, 8
_MAX_TURNS, _MAX_SIZE = 7, 7
_NONE = -1
_NEW, _OLD, _SHARED = range(3)


@dataclass(slots=True, eq=False)
class Visit:
    """Chunks of one request that have the same traits. A chunk leaves its visit when it is requested again."""

    time: int
    kind: Kind
    """The traits: the conversation's turn, how much of the prompt was new, the time since the last turn, and the role.

    The role says whether the chunks are new, from an earlier turn, or shared between conversations.
    """
    turn: int
    chunks: int
    tail: bytes | None
    counted_age: int = 0


class History:
    def __init__(self) -> None:
        self.now = 0
        self.hazards = Hazards()
        self.visits: OrderedDict[bytes, Visit] = OrderedDict()
        self._forks: set[bytes] = set()  # the chunks after which prompts have diverged
        self._waiting: dict[Visit, None] = {}
        self._fitted_at = 0

    @property
    def mean_chunks(self) -> float:
        return (len(self.visits) + 1) / (len(self._waiting) + 1)

    def see(self, digests: Sequence[bytes]) -> None:
        self.now, digests = self.now + 1, list(dict.fromkeys(digests))
        known, turn, gap = leading(digests, self.visits), 0, _NONE
        if known:
            last = self.visits[end := digests[known - 1]]
            if last.tail != end:
                self._forks.add(end)
            if last.tail == end or last.kind[-1] != _SHARED:
                turn, gap = last.turn + 1 if last.tail == end else _NONE, (self.now - last.time).bit_length()
        for visit, count in Counter(filter(None, map(self.visits.get, digests))).items():
            self._leave(visit, count)
            self.hazards.reused(visit.kind, count, self.now - visit.time)
        shared = next((end for end in range(known, 0, -1) if digests[end - 1] in self._forks), 0)
        stage = turn if turn < 2 else min(turn, _MAX_TURNS).bit_length() + (turn > 2)
        traits, turn = (stage, min((len(digests) - known).bit_length(), _MAX_SIZE), gap), max(turn, 0)
        self._add(digests[known:], (*traits, _NEW), turn, digests[-1])
        self._add(digests[shared:known], (*traits, _OLD), turn, digests[-1])
        self._add(digests[:shared], (_NONE - 1, _NONE, _NONE - 1, _SHARED), 0, None)

    def extend(self, before: bytes | None, digests: Sequence[bytes]) -> None:
        """Records chunks that were stored without a lookup, as generated tokens are."""
        if earlier := self.visits.get(before or b""):
            self._add(digests, earlier.kind, earlier.turn, digests[-1])
        else:
            self.see(digests)

    def trim(self, cached: int) -> None:
        while len(self.visits) > max(_MIN_REMEMBERED, _REMEMBERED_FOR_EACH_CACHED * cached):
            digest, visit = self.visits.popitem(last=False)
            self._forks.discard(digest)
            self._leave(visit, 1)

    def is_fit_due(self) -> bool:
        requests = max(len(self._waiting) // _VISITS_FOR_EACH_REQUEST, _MIN_REQUESTS_A_FIT)
        return self.now - self._fitted_at >= requests

    def fit(self, kept: float = 1.0) -> None:
        """Fits the hazards again. Past observations lose half their weight in as many requests as there are visits.

        Their weight is also multiplied by `kept`.
        """
        for visit in self._waiting:
            self.hazards.waited(visit.kind, visit.chunks, visit.counted_age, age := self.now - visit.time)
            visit.counted_age = age
        half_lives = (self.now - self._fitted_at) / max(len(self._waiting), _VISITS_FOR_EACH_REQUEST)
        # The chunks of one prompt come back together, so a whole prompt's chunks count as one piece of evidence.
        self.hazards.fit(kept * 0.5 ** min(half_lives, 1), prior=self.mean_chunks)
        self._fitted_at = self.now

    def _add(self, digests: Sequence[bytes], kind: Kind, turn: int, tail: bytes | None) -> None:
        if digests:
            self._waiting[visit := Visit(self.now, kind, turn, len(digests), tail)] = None
            for digest in reversed(digests):
                self.visits[digest] = visit
                self.visits.move_to_end(digest)

    def _leave(self, visit: Visit, chunks: int) -> None:
        self.hazards.waited(visit.kind, chunks, visit.counted_age, self.now - visit.time)
        visit.chunks -= chunks
        if not visit.chunks:
            del self._waiting[visit]


def leading(digests: Sequence[bytes], present: Container[bytes]) -> int:
    return next((count for count, digest in enumerate(digests) if digest not in present), len(digests))
