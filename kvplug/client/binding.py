"""The internal API's stores and loads: a session, and the engine memory that it copies to and from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, TypeAlias, TypeVar

from kvplug.client.blocks import Blocks, BlockTable, block_tables
from kvplug.client.copy_queue import Continuation
from kvplug.client.groups import GroupMemory
from kvplug.client.holds import Hold
from kvplug.client.hooks import HookedRequest
from kvplug.client.interrupts import SafeFuture, resolved, uninterrupted
from kvplug.client.layer_loads import RetrieveByLayer
from kvplug.client.paged import check_in_place, layer_order
from kvplug.client.results import Loaded, Stored
from kvplug.client.session import Session
from kvplug.client.sources import Sources
from kvplug.client.transfers import Get, Put, Retrieve, Store, Transfer
from kvplug.core.errors import InputError
from kvplug.core.keys import Keys, keys_from_digests

T = TypeVar("T")


class ForeignKeys(NamedTuple):
    """The digests and the tenant of a prompt that was hashed in another process."""

    digests: Sequence[bytes]
    tenant: str


PromptKeys: TypeAlias = Keys | ForeignKeys
"""Both kinds of keys begin at the prompt's first chunk."""


@dataclass(frozen=True)
class Binding:
    """A session together with the engine's memory.

    Every method is called on the engine's thread, raises at once for bad blocks, and never waits for a copy.
    """

    session: Session
    memory: Mapping[str, GroupMemory]

    def store(
        self, keys: PromptKeys, blocks: Blocks, start: int, end: int, groups: Iterable[str] | None = None
    ) -> SafeFuture[Stored]:
        """Stores the tokens [start, end), of all groups or of those given. `end` is the end of a chunk."""
        return self._begin(Store, keys, self.tables(blocks, end, groups), start, end)

    def load(
        self,
        keys: PromptKeys,
        blocks: Blocks,
        start: int,
        end: int,
        hold: Hold | None = None,
        tail_tokens: int = 0,
        group_starts: Mapping[str, int] | None = None,
        by_layer: bool = False,
    ) -> SafeFuture[Loaded]:
        """Loads the tokens [start, end) of a hit. `hold` is None if another process, the scheduler, holds the hit."""
        tables = self.tables(blocks, end)
        for group, table in tables.items():
            table.engine_end = end + tail_tokens if tail_tokens else 0
            table.group_start = (group_starts or {}).get(group, 0)
        if by_layer and not all(layer_order(group.kv).index_of for group in self.memory.values()):
            raise InputError("to load by layer, name the layers: give each PagedKV a mapping of tensors, or `layers`")

        def count(loaded: Loaded, _: Sources) -> None:
            # Otherwise the process that holds the hit counts the load, once all ranks have reported.
            if hold:
                self._count(hold.sources.tokens_by_tier(loaded.start, loaded.end, self.session.chunk_tokens))

        return self._begin(RetrieveByLayer if by_layer else Retrieve, keys, tables, start, end, hold, count)

    def put(self, keys: Keys, blocks: Blocks, group: str) -> SafeFuture[list[bool]]:
        return self._begin(Put, keys, self.tables(blocks, keys.tokens, [group]), 0, keys.tokens)

    def get(self, keys: Keys, blocks: Blocks, group: str, is_counted: bool = False) -> SafeFuture[list[bool]]:
        def count(arrived: list[bool], sources: Sources) -> None:
            self._count(sources.of_chunks(compress(range(len(arrived)), arrived), self.session.chunk_tokens))

        tables = self.tables(blocks, keys.tokens, [group])
        return self._begin(Get, keys, tables, 0, keys.tokens, on_result=count if is_counted else None)

    def fenced(self) -> "Binding":
        """Returns a binding for use on another thread, whose copies wait for the work that this thread has queued."""
        return Binding(
            self.session, {group: replace(own, fence=own.copier.fence()) for group, own in self.memory.items()}
        )

    def tables(self, blocks: Blocks, tokens: int, groups: Iterable[str] | None = None) -> dict[str, BlockTable]:
        """Checks the block lists of a prompt of `tokens` tokens, and returns a table for each group."""
        self.session.check_open()
        kv = {}
        for group in self.session.registration.groups if groups is None else groups:
            if group not in self.memory:
                raise InputError(f"group {group!r} has a layout but no memory; use the model that `bind` returns")
            kv[group] = self.memory[group].kv
            check_in_place(kv[group])
        return block_tables(kv, blocks, self.session.chunk_tokens, tokens)

    def _count(self, tokens_by_tier: dict[str, int]) -> None:
        """Counts a load. Every rank loads the same tokens, so only the first rank counts them."""
        rank = self.session.registration.rank
        if not (rank.tp or rank.pp or rank.cp):
            self.session.count_load(tokens_by_tier)

    def _begin(
        self,
        kind: type[Transfer[T]],
        keys: PromptKeys,
        tables: Mapping[str, BlockTable],
        start: int,
        end: int,
        hold: Hold | None = None,
        on_result: Callable[[T, Sources], None] | None = None,
    ) -> SafeFuture[T]:
        session, runtime = self.session, self.session.runtime
        transfer = kind(session.owner, self.memory, tables, keys.digests, keys.tenant, start, end)
        transfer.on_result = on_result
        if hold:
            hold.check_not_released()

        def begin(allowed_end: int) -> SafeFuture[T]:
            if allowed_end == start:
                return resolved(transfer.result({}), transfer.new_future)
            if allowed_end != end:
                transfer.stop_at(allowed_end)
            return uninterrupted(lambda: self._queue(transfer, hold))

        if (hook := runtime.store_hook if kind.to_host else runtime.retrieve_hook) is None:
            return begin(end)
        shown = keys if isinstance(keys, Keys) else keys_from_digests(runtime.hasher, session.chunk_tokens, *keys)
        future = HookedRequest(session.name, shown, start, end, begin).pass_through(hook, session.faults)
        return future or resolved(transfer.result({}), transfer.new_future)

    def _queue(self, transfer: Transfer[T], hold: Hold | None) -> SafeFuture[T]:
        session, runtime = self.session, self.session.runtime
        unhold: Callable[[], None] = hold.keep_for_a_load() if hold else lambda: None

        def run() -> T | Continuation[T]:
            result = transfer.run()  # a continuation reads no chunk that the hold keeps
            with session.faults.contained("releasing a hit"):
                unhold()
            return result

        try:
            with runtime.admitting(session.owner.number, session.name):
                future = (runtime.stores if transfer.to_host else runtime.loads).submit(
                    session.owner.number, run, transfer.task, transfer.new_future()
                )
        except BaseException:
            unhold()
            raise
        if hold:
            future.when_done(lambda _: unhold())  # a cancelled transfer never calls `run`
        return future
