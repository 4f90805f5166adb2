"""The internal API, which `Model` and the connector both use: one registered rank. `binding.py` adds its memory.

The caller has checked the arguments. docs/architecture.md follows three requests.
"""

import copy
import math
import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import InvalidStateError
from contextlib import suppress

from kvplug.client.connections.base import Connection
from kvplug.client.holds import Hold
from kvplug.client.hooks import HookedRequest
from kvplug.client.interrupts import SafeFuture, resolved
from kvplug.client.results import Hit
from kvplug.client.runtime import Runtime
from kvplug.client.sources import Sources
from kvplug.client.tracing import begin_range
from kvplug.client.transfers import Owner
from kvplug.core import calls
from kvplug.core.errors import ClosedError, InputError, KVPlugError, UnavailableError
from kvplug.core.events import Changes, ChunkNote
from kvplug.core.keys import Keys
from kvplug.core.namespace import Registration
from kvplug.core.terms import Terms

_NO_TERMS = Terms()
_NOTES_IN_A_CALL = 256


class Session:
    """One registered rank. Closing it ends every hold and lease that was taken through it."""

    def __init__(self, runtime: Runtime, registration: Registration, parent: "Session | None" = None) -> None:
        """Closing `parent` closes this one too."""
        self.runtime, self.registration, self.service, self.faults = (
            runtime,
            registration,
            runtime.service,
            runtime.faults,
        )
        self.name, self.chunk_tokens = registration.identity.name, registration.chunk_tokens
        self.owner = Owner(secrets.randbits(63), registration, runtime.service, runtime.faults, threading.Event())
        self.scope = (runtime, registration.identity, registration.rank.sizes, registration.chunk_tokens)
        """A hit serves every rank and binding of the engine that looked it up."""
        units = (
            self.chunk_tokens if group.is_whole_only_at_chunk_ends else group.block_size
            for group in registration.groups.values()
        )
        self.load_unit = math.lcm(*units)
        """A load ends at a multiple of it: at a block's end, or at a chunk's with a state or a trimmed window."""
        self._lookup_connection: Callable[[], Connection] = runtime.service.connection
        self._children: list[Session] = []
        runtime.register(self.owner.number, registration)
        if parent:
            parent._children.append(self)  # noqa: SLF001

    def looking_up_through(self, connection: Connection) -> "Session":
        """The same registration, whose lookups, holds and counts go another way than to its service."""
        other = copy.copy(self)
        other._lookup_connection = lambda: connection  # noqa: SLF001
        return other

    def check_open(self) -> None:
        self.runtime.check_open(self.owner.number, self.name)

    def checked_keys(self, keys: Keys) -> Keys:
        self.check_open()
        if not isinstance(keys, Keys):
            raise InputError(f"keys must come from `model.keys(tokens)`, not be a {type(keys).__name__}")
        if keys.chunk_tokens != self.chunk_tokens:
            raise InputError(f"the keys are for chunks of {keys.chunk_tokens} tokens, not of {self.chunk_tokens}")
        return keys

    def check_start(self, start: int) -> None:
        for group, layout in self.registration.groups.items():
            if layout.kind != "recurrent" and start % layout.block_size:
                raise InputError(f"start={start} lies inside a block of group {group!r}, of {layout.block_size} tokens")

    def lookup(
        self,
        keys: Keys,
        start: int,
        end: int | None,
        *,
        seconds: float | None,
        pooled: bool,
        request: int | None = None,
        terms: Terms = _NO_TERMS,
        group_starts: Mapping[str, int] | None = None,
        when_done: Callable[[], None] = lambda: None,
        is_counted: bool = True,
    ) -> SafeFuture[Hit]:
        """Starts a lookup of the tokens [start, end), and does not wait. Any failure is a counted miss.

        Lookups with the same `request` count as one, when `count_request` is called. `when_done` runs on any
        thread, perhaps before this returns.
        """
        self.check_open()
        size, asked_end = self.chunk_tokens, min(keys.tokens + keys.tail_tokens, math.inf if end is None else end)
        whole_end = max(start, int(asked_end) // size * size)
        patience, starts = self.service.config.lookup_seconds if seconds is None else seconds, dict(group_starts or {})

        def begin(allowed_end: int) -> SafeFuture[Hit]:
            tail = max(int(asked_end) - whole_end, 0) if allowed_end == whole_end else 0
            digests, context = keys.digests[: allowed_end // size], calls.Context(keys.tenant)
            call = calls.Lookup(
                self.owner.number, digests, start, patience, pooled, tail, request, context, terms, starts, is_counted
            )
            return self.start_lookup(keys, call, when_done)

        if (hook := self.runtime.lookup_hook) is None:
            return begin(whole_end)
        future = HookedRequest(self.name, keys, start, whole_end, begin).pass_through(hook, self.faults)
        if future is None:
            when_done()
        return future or resolved(Hit(keys, start, start, Hold(self.scope)))

    def count_request(self, request: int, tail_tokens: int) -> None:
        self.send(calls.CountRequest(self.owner.number, request, tail_tokens))

    def count_load(self, tokens_by_tier: dict[str, int], prefill_seconds: float | None = None) -> None:
        if tokens_by_tier:
            self.send(calls.CountLoad(self.owner.number, tokens_by_tier, prefill_seconds))

    def start_retaining(self, keys: Keys, name: str, seconds: float) -> None:
        self.send(calls.Retain(self.owner.number, keys.digests, name, seconds, calls.Context(keys.tenant)))

    def stop_retaining(self, tenant: str, name: str) -> None:
        self.send(calls.StopRetaining(self.owner.number, name, calls.Context(tenant)))

    def retain(self, keys: Keys, name: str, seconds: float) -> int:
        """As `start_retaining`, but it waits, and gives the tokens that are retained."""
        call = calls.Retain(self.owner.number, keys.digests, name, seconds, calls.Context(keys.tenant))
        with self.faults.contained("retain"):
            return int(self.service.connection().call(call))
        return 0

    def send(self, call: calls.OwnerCall) -> None:
        """A call that takes the way of the lookups, and needs no answer."""
        with suppress(UnavailableError):
            self._lookup_connection().start(call)

    def exists(self, keys: Keys, group: str, as_lookup: bool) -> list[bool]:
        seconds, context = self.service.config.lookup_seconds, calls.Context(keys.tenant)
        call = calls.Exists(self.owner.number, keys.digests, group, seconds, as_lookup, context)
        with self.faults.contained("exists"):
            return list(self.service.connection().call(call))
        return [False] * len(keys)

    def changes(self) -> SafeFuture[Changes]:
        result: SafeFuture[Changes] = SafeFuture()
        result.set_running_or_notify_cancel()  # after a cancel, what the answer has would be lost

        def answered(answer: Changes | KVPlugError) -> None:
            result.set_result(Changes([], pool="", is_whole=False) if isinstance(answer, KVPlugError) else answer)

        try:
            self.service.connection().start(calls.TakeChanges(self.owner.number), answered)
        except UnavailableError as error:
            answered(error)
        return result

    def leave_notes(self, notes: list[ChunkNote]) -> None:
        with suppress(UnavailableError):
            for first in range(0, len(notes), _NOTES_IN_A_CALL):
                part = notes[first : first + _NOTES_IN_A_CALL]
                self.service.connection().start(calls.LeaveNotes(self.owner.number, part))

    def close(self) -> None:
        for child in self._children:
            child.close()
        self.runtime.unregister(self.owner.number)

    def start_lookup(self, keys: Keys, call: calls.Lookup, when_done: Callable[[], None]) -> SafeFuture[Hit]:
        result: SafeFuture[Hit] = SafeFuture()
        end_range, connection = begin_range("lookup"), None

        def answered(answer: calls.Found | KVPlugError) -> None:
            end_range()
            if isinstance(answer, KVPlugError):
                if not isinstance(answer, ClosedError):
                    self.faults.record("lookup", answer)
                answer = calls.Found(call.start)
            hold = Hold(self.scope, connection, call.owner, answer.ticket)
            hold.was_put_off, hold.was_cut_short = answer.is_put_off, answer.is_cut_short
            hold.sources = Sources(answer.pool, answer.sources)
            try:
                result.set_result(Hit(keys, call.start, answer.end, hold))
            except InvalidStateError:  # it was cancelled
                hold.release()
            when_done()

        try:
            connection = self._lookup_connection()
        except UnavailableError as error:
            answered(error)
            return result
        # Before the call starts: until then no other thread has the future, so an interrupt does no harm.
        result.when_done(lambda future: stop_waiting() if future.cancelled() else None)
        stop_waiting = connection.start(call, answered)
        return result
