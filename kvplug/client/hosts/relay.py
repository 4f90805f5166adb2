"""The workers' side: on each host, one worker looks up and holds for all the ranks there."""

import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future

from msgspec.structs import replace

from kvplug.client.hosts.messages import HostAnswer, HostCall
from kvplug.client.results import Hit, give_up, hold_of
from kvplug.client.session import Session
from kvplug.core import calls
from kvplug.core.keys import keys_from_digests


class Relay:
    """Passes the scheduler's calls to this host's server, and collects the answers. Used from the worker's thread."""

    def __init__(self, worker: Session, host: int, ranks: int) -> None:
        self._host = host
        registration = replace(worker.registration, local_ranks=ranks, looks_up_for_host=True)
        self._session = Session(worker.runtime, registration, parent=worker)
        self._lookups: dict[int, Future[Hit]] = {}
        # Each answered lookup's number and duration. Any thread may append.
        self._answered: deque[tuple[int, float]] = deque()

    def start(self, host_calls: Iterable[HostCall]) -> None:
        for host, call, number in ((each.host, each.call, each.number) for each in host_calls):
            if host != self._host:
                continue
            if isinstance(call, calls.Lookup):
                self._look_up(call, number)
            elif isinstance(call, calls.Claim):
                hold_of(self._lookups[call.ticket].result()).claim(wait=False)
            elif isinstance(call, calls.Release):
                give_up(self._lookups.pop(call.ticket))
            else:
                self._session.send(replace(call, owner=self._session.owner.number))

    def take_answers(self) -> tuple[HostAnswer, ...]:
        answers = []
        while self._answered:
            number, seconds = self._answered.popleft()
            if number in self._lookups:  # otherwise the lookup was released before its answer came
                hold = hold_of(hit := self._lookups[number].result())
                sources = hold.sources.backing, hold.sources.pool
                answers.append(HostAnswer(number, hit.end, hold.was_put_off, hold.was_cut_short, seconds, *sources))
        return tuple(answers)

    def _look_up(self, call: calls.Lookup, number: int) -> None:
        session, began = self._session, time.monotonic()
        self._lookups[number] = session.start_lookup(
            keys_from_digests(session.runtime.hasher, session.chunk_tokens, call.digests, call.context.tenant),
            replace(call, owner=session.owner.number),
            lambda: self._answered.append((number, time.monotonic() - began)),
        )
