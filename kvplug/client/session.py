"""The internal API of one registered rank, which both `Model` and the connector use.

`binding.py` adds loads and stores. Callers have already checked the arguments. docs/architecture.md follows a lookup, a
load and a store through this code.
"""

import copy
import math
import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import InvalidStateError
from contextlib import suppress

from msgspec.structs import replace

from kvplug.client.connections.base import Connection
from kvplug.client.holds import Hold
from kvplug.client.hooks import HookedRequest
from kvplug.client.interrupts import SafeFuture, resolved
from kvplug.client.results import Hit
from kvplug.client.runtime import Runtime
from kvplug.client.sources import Sources
from kvplug.client.tracing import begin_range, prepare_ranges
from kvplug.client.transfers import Owner
from kvplug.core import calls
from kvplug.core.errors import ClosedError, InputError, KVPlugError, UnavailableError
from kvplug.core.events import Changes, ChunkNote
from kvplug.core.keys import Keys, empty_keys
from kvplug.core.namespace import Registration
from kvplug.core.terms import Terms

_NO_TERMS = Terms()
_NOTES_IN_A_CALL = 256


class Session:
    """One registered rank. Closing it ends every hold and lease that was taken through it."""

    def __init__(self, runtime: Runtime, registration: Registration, parent: "Session | None" = None) -> None:
        """If `parent` is given, closing the parent also closes this session."""
        prepare_ranges()
        self.runtime, self.registration, self.service, self.faults = (
            runtime,
            registration,
            runtime.service,
            runtime.faults,
        )
        self.name, self.chunk_tokens = registration.identity.name, registration.chunk_tokens
        self.owner = Owner(secrets.randbits(63), registration, runtime.service, runtime.faults, threading.Event())
        self.scope = (runtime, registration.identity, registration.rank.sizes, registration.chunk_tokens)
        """Sessions with an equal scope may load each other's hits, as the ranks of one engine do."""
        units = (
            self.chunk_tokens if group.is_whole_only_at_chunk_ends else group.block_size
            for group in registration.groups.values()
        )
        self.load_unit = math.lcm(*units)
        """A load must end at a multiple of this: a block, or a chunk if a group has a state or a trimmed window."""
        self._lookup_connection: Callable[[], Connection] = runtime.service.connection
        self._children: list[Session] = []
        self._plain_empty_keys: Keys | None = None
        runtime.register(self.owner.number, registration)
        if parent:
            parent._children.append(self)  # noqa: SLF001

    def looking_up_through(self, connection: Connection) -> "Session":
        """Returns a copy of this session that sends its lookups, holds and counts through `connection`."""
        other = copy.copy(self)
        other._lookup_connection = lambda: connection  # noqa: SLF001
        return other

    def check_open(self) -> None:
        self.runtime.check_open(self.owner.number, self.name)

    def empty_keys(self, salt: str | None, tags: Mapping[str, str] | None) -> Keys:
        """Returns the keys of a prompt with no tokens yet. Without a salt or tags, they are made only once."""
        if salt is not None or not (tags is None or (type(tags) is dict and not tags)):
            return empty_keys(self.runtime.hasher, self.chunk_tokens, salt, tags)
        if self._plain_empty_keys is None:
            self._plain_empty_keys = empty_keys(self.runtime.hasher, self.chunk_tokens, None, None)
        return self._plain_empty_keys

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
        """Starts a lookup of the tokens [start, end) without waiting. A failure is counted, and gives an empty hit.

        Lookups with the same `request` number count as one request, once `count_request` is called. `when_done` may run
        on any thread, even before this method returns.
        """
        self.check_open()
        call = self._lookup_call(keys, start, end, seconds, pooled, request, terms, group_starts, is_counted)
        if (hook := self.runtime.lookup_hook) is None:
            return self.start_lookup(keys, call, when_done)
        whole_end = max(start, len(call.digests) * self.chunk_tokens)

        def begin(allowed_end: int) -> SafeFuture[Hit]:
            shorter = replace(call, digests=call.digests[: allowed_end // self.chunk_tokens], tail=0)
            return self.start_lookup(keys, call if allowed_end == whole_end else shorter, when_done)

        future = HookedRequest(self.name, keys, start, whole_end, begin).pass_through(hook, self.faults)
        if future is None:
            when_done()
        return future or resolved(Hit(keys, start, start, Hold(self.scope)))

    def lookup_and_wait(self, keys: Keys, start: int, end: int | None, *, seconds: float | None, pooled: bool) -> Hit:
        """Like `lookup(...).result()`, but quicker, since it makes a future only if a plugin's hook needs one."""
        if self.runtime.lookup_hook:
            return self.lookup(keys, start, end, seconds=seconds, pooled=pooled).result()
        call, end_range, connection = self._lookup_call(keys, start, end, seconds, pooled), begin_range("lookup"), None
        try:
            connection = self._lookup_connection()
            answer = connection.call(call)
        except KVPlugError as error:
            answer = error
        end_range()
        return self._hit_from(answer, keys, call, connection)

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
        """Like `start_retaining`, but waits for the answer and returns how many tokens are retained."""
        call = calls.Retain(self.owner.number, keys.digests, name, seconds, calls.Context(keys.tenant))
        with self.faults.contained("retain"):
            return int(self.service.connection().call(call))
        return 0

    def send(self, call: calls.OwnerCall) -> None:
        """Sends a call that needs no answer, over the connection that lookups use."""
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
        # The future cannot be cancelled, since the changes in the answer would be lost.
        result.set_running_or_notify_cancel()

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
        """Sends a lookup straight to the service, without the plugins' hooks."""
        result: SafeFuture[Hit] = SafeFuture()
        end_range, connection = begin_range("lookup"), None

        def answered(answer: calls.Found | KVPlugError) -> None:
            end_range()
            hit = self._hit_from(answer, keys, call, connection)
            try:
                result.set_result(hit)
            except InvalidStateError:  # it was cancelled
                hit.release()
            when_done()

        try:
            connection = self._lookup_connection()
        except UnavailableError as error:
            answered(error)
            return result
        # Added before the call starts. No other thread has the future yet, so an interrupt here does no harm.
        result.when_done(lambda future: stop_waiting() if future.cancelled() else None)
        stop_waiting = connection.start(call, answered)
        return result

    def _lookup_call(
        self,
        keys: Keys,
        start: int,
        end: int | None,
        seconds: float | None,
        pooled: bool,
        request: int | None = None,
        terms: Terms = _NO_TERMS,
        group_starts: Mapping[str, int] | None = None,
        is_counted: bool = True,
    ) -> calls.Lookup:
        size, tokens = self.chunk_tokens, keys.tokens + keys.tail_tokens
        asked_end = tokens if end is None else min(tokens, end)
        whole_end = max(start, asked_end // size * size)
        return calls.Lookup(
            owner=self.owner.number,
            digests=keys.digests[: whole_end // size],
            start=start,
            seconds=self.service.config.lookup_seconds if seconds is None else seconds,
            pooled=pooled,
            tail=max(asked_end - whole_end, 0),
            request=request,
            context=calls.Context(keys.tenant),
            terms=terms,
            group_starts=dict(group_starts or {}),
            is_counted=is_counted,
        )

    def _hit_from(
        self, answer: calls.Found | KVPlugError, keys: Keys, call: calls.Lookup, connection: Connection | None
    ) -> Hit:
        """Turns the service's answer into a hit. An error gives an empty hit, and is counted as a fault."""
        if isinstance(answer, KVPlugError):
            if not isinstance(answer, ClosedError):
                self.faults.record("lookup", answer)
            answer = calls.Found(call.start)
        hold = Hold(self.scope, connection, call.owner, answer.ticket)
        hold.was_put_off, hold.was_cut_short = answer.is_put_off, answer.is_cut_short
        hold.sources = Sources(answer.pool, answer.sources)
        return Hit(keys, call.start, answer.end, hold)
