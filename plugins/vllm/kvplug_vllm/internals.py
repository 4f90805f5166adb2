"""Wraps the objects of a running vLLM: its requests, blocks and events. `engine.py` reads its config."""

import hashlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import msgspec
import torch
import vllm
from msgspec.structs import replace

import kvplug
from kvplug_vllm import releases
from kvplug_vllm.facts import Engine, Hint, LoraAdapter, Prompt
from kvplug_vllm.plugin import TESTED_VERSIONS

Table: TypeAlias = Mapping[str, Sequence[int | None]]
"""A request's block ids in each group, with None for an absent block."""


@contextmanager
def interface() -> Iterator[None]:
    """Wraps a use of vLLM at start-up, so that a release which lacks an interface gives one clear error."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise kvplug.PluginError(
            f"vLLM {vllm.__version__} lacks an interface that kvplug-vllm needs ({error}). "
            f"It is tested with vLLM {', '.join(TESTED_VERSIONS)}"
        ) from error


with interface():
    from vllm.distributed import get_pp_group, get_tp_group, kv_events
    from vllm.distributed.kv_transfer.kv_connector.v1 import base, metrics
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.core.kv_cache_utils import get_block_hash, maybe_convert_block_hash, resolve_block_hashes
    from vllm.v1.core.sched.output import KVConnectorBlockState, SchedulerOutput
    from vllm.v1.metrics.cache_hit_source import CacheHitSource
    from vllm.v1.request import Request as EngineRequest

    HandshakeMetadata: Any = base.KVConnectorHandshakeMetadata
    Metadata: Any = base.KVConnectorMetadata
    WorkerMetadata: Any = base.KVConnectorWorkerMetadata
    Stats: Any = metrics.KVConnectorStats

    class Connector(base.KVConnectorBase_V1, base.SupportsHMA):
        _cache_hit_source = CacheHitSource.HOST

    # These are used only once requests come. Touching them here makes their absence an error at start-up.
    _ = (
        releases.has("skip_reading_external_kv") and EngineRequest.skip_reading_external_kv,
        KVConnectorBlockState.get_block_ids,
        SchedulerOutput.has_sync_kv_loads,
        SchedulerOutput.preempted_req_ids,
        releases.has("keep_decode_resume_state") and managers.MambaManager._decode_resume_block_idx,
    )


def check_hooks(connector: type) -> None:
    """Raises if the connector implements a hook that vLLM has dropped, since that hook would never be called."""
    with interface():
        for name in vars(connector):
            if not name.startswith("_") and releases.has(name):
                getattr(Connector, name)


# A worker


def own_rank() -> kvplug.Rank:
    tp, pp = get_tp_group(), get_pp_group()
    return kvplug.Rank(tp=tp.rank_in_group, tp_size=tp.world_size, pp=pp.rank_in_group, pp_size=pp.world_size)


def from_all_ranks(own: str) -> list[str]:
    """Gathers one text from each rank, in rank order. It waits until all the replica's workers have called it."""
    values = [own]
    for group in get_tp_group(), get_pp_group():
        gathered: list[list[str]] = [[]] * group.world_size
        torch.distributed.all_gather_object(gathered, values, group.cpu_group)
        values = [value for part in gathered for value in part]
    return values


def transfer_results(ended: set[str], failed: set[str]) -> Any:
    """Reports ended loads by request. vLLM would stop if it were told of a hybrid model's bad blocks instead."""
    return KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)


# The scheduler


def id_of(request: Any) -> str:
    return str(request.request_id)


def worker_metadata(connector_output: Any) -> Any:
    return connector_output.kv_connector_worker_meta


class Request:
    """One of vLLM's requests, as the adapter uses it."""

    def __init__(self, request: Any, hash_block_size: int = 1) -> None:
        self._request, self._hash_block_size = request, hash_block_size
        self._hidden_hashes: list[Any] = []
        self.id = id_of(request)
        self.may_load = releases.may_load(request)
        lora = request.lora_request
        self.adapter = LoraAdapter(lora.lora_int_id, lora.lora_name, lora.lora_path) if lora else None

    @property
    def tokens(self) -> int:
        return self._request.num_tokens  # type: ignore[no-any-return]

    @property
    def computed(self) -> int:
        """The tokens computed before the step that is being scheduled, as if all drafts in flight were accepted."""
        return self._request.num_computed_tokens  # type: ignore[no-any-return]

    @property
    def confirmed_tokens(self) -> int:
        """How many tokens certainly have their KV, whatever becomes of the steps in flight."""
        return max(min(self.computed - int(self._request.num_in_flight_tokens), self.tokens - 1), 0)

    @property
    def params(self) -> Mapping[str, Any]:
        return self._request.kv_transfer_params or {}

    @property
    def is_prefilled_elsewhere(self) -> bool:
        """Whether another engine has the prompt's KV. NIXL clears the flag once that KV is on its way."""
        return bool(self.params.get("do_remote_prefill"))

    @property
    def is_salted(self) -> bool:
        return bool(self._request.cache_salt)

    @property
    def salt(self) -> str | None:
        return self._request.cache_salt  # type: ignore[no-any-return]

    @property
    def hints(self) -> list[Hint]:
        """The request's `kv_hints`, in the versions that vLLM's own offloading accepts."""
        envelope = releases.kv_hints(self._request)
        if envelope is None or envelope.protocol_version != "0.1":
            return []
        known = (action for action in envelope.actions if action.action_version.partition(".")[0] == "1")
        return [Hint(envelope.message_id, action.action_type, action.payload) for action in known]

    @property
    def has_more_than_text(self) -> bool:
        return bool(self._request.mm_features) or self._request.prompt_embeds is not None

    @property
    def is_running(self) -> bool:
        return bool(self._request.status.name == "RUNNING")

    @property
    def preemptions(self) -> int:
        return int(self._request.num_preemptions)

    def end_hashes(self, tokens: int) -> None:
        """Drops the request's block hashes from token `tokens` on, for good. vLLM caches no block without a hash."""
        del self._request.block_hashes[tokens // self._hash_block_size :]
        self._request._block_hasher = None

    def hide_hashes(self, tokens: int) -> None:
        """Like `end_hashes`, but only until `show_hashes`. The request must gain no token in between."""
        hashes, kept = self._request.block_hashes, tokens // self._hash_block_size
        self._hidden_hashes, hashes[kept:] = hashes[kept:], []

    def show_hashes(self) -> None:
        self._request.block_hashes += self._hidden_hashes
        self._hidden_hashes = []

    def count_as_cached(self, *, own: int, external: int) -> None:
        """Corrects the `cached_tokens` in the request's reply."""
        if self._request.prefill_stats and not self.preemptions:
            self._request.prefill_stats.set(self._request.num_prompt_tokens, own, external)

    def tokens_from(self, start: int) -> Sequence[int]:
        return self._request.all_token_ids[start:]  # type: ignore[no-any-return]

    def prompt(self, engine: Engine) -> Prompt:
        request = self._request
        if request.resumable:
            raise kvplug.InputError("its input is streamed, so vLLM rewrites its tokens")
        if request.mm_features and not engine.names_media:
            raise kvplug.InputError("vLLM hashes no media while both its prefix cache and its processor cache are off")
        places = [(item.identifier, item.mm_position) for item in request.mm_features or ()]
        media = [kvplug.Media(f"media {name}", place.offset, place.length) for name, place in places if place.length]
        return Prompt(self.tokens_from(0), request.cache_salt, [*media, *self._embeddings()], self.adapter, self.params)

    def _embeddings(self) -> Iterator[kvplug.Media]:
        """Describes prompt embeddings as media. vLLM has already hashed all but their last rows on another thread."""
        if (rows := self._request.prompt_embeds) is None:
            return
        digests = dict(getattr(self._request, "_prompt_embeds_per_block_hashes", {}))
        if (hashed := max((end for _, end in digests), default=0)) < len(rows):
            tail = rows[hashed:].cpu().contiguous().view(torch.uint8).numpy()
            digests[hashed, len(rows)] = hashlib.sha256(tail).digest()
        are_tokens = self._request.prompt_is_token_ids or ()
        for (start, end), digest in digests.items():
            name = f"embeddings {rows.dtype} {digest.hex()} {bytes(are_tokens[start:end]).hex()}"
            yield kvplug.Media(name, start, end - start)


class BlockPool:
    """vLLM's pool of blocks. It keeps blocks that are being saved from being given to other requests."""

    def __init__(self, engine: Engine, manager: Any) -> None:
        self._groups = {int(group.name): group for group in engine.groups}
        self._kept: dict[Hashable, list[Any]] = {}
        self._borrowed: list[Any] = []
        self.resets, self.refused_reset = 0, False
        """How often vLLM has emptied its own prefix cache, and whether its latest try failed."""
        with interface():
            self._pool, self._managers = manager.block_pool, manager.coordinator.single_type_managers
            self._cached_tokens = releases.cached_tokens(manager)
            self._null = self._pool.null_block.block_id
            self._reset, self._pool.reset_prefix_cache = self._pool.reset_prefix_cache, self._reset_around_saves

    @property
    def will_free_blocks(self) -> bool:
        uses = Counter(block.block_id for blocks in self._kept.values() for block in blocks)
        return any(self._pool.blocks[block].ref_cnt == count for block, count in uses.items())

    def wrap(self, request: Any) -> Request:
        return Request(request, self._pool.hash_block_size)

    def cached_tokens(self, request: Request) -> int:
        """How many of the request's tokens vLLM's own prefix cache has now."""
        return int(self._cached_tokens(request._request))

    def keep(self, job: Hashable, block_ids: Iterable[int]) -> None:
        self._kept[job] = [self._pool.blocks[block] for block in block_ids]
        self._pool.touch(self._kept[job])

    def release(self, job: Hashable) -> None:
        self._pool.free_blocks(reversed(self._kept.pop(job)))  # so that tails are evicted first

    def borrow(self, count: int) -> list[int] | None:
        """Takes free blocks for kvplug's own use until `give_back`. Returns None if there are too few."""
        if count > self._pool.get_num_free_blocks():
            return None
        self._borrowed = self._pool.get_new_blocks(count)
        return [block.block_id for block in self._borrowed]

    def give_back(self) -> None:
        self._pool.free_blocks(self._borrowed)
        self._borrowed = []

    def table(self, block_ids: Sequence[list[int]]) -> dict[str, Sequence[int | None]]:
        return {
            group.name: [None if block == self._null else block for block in ids] if self._null in ids else ids
            for index, ids in enumerate(block_ids)
            if (group := self._groups.get(index))
        }

    def table_for_load(self, request: Any, blocks: Any) -> Table:
        """Returns the blocks that a load fills.

        For a window at the prompt's end, the blocks before the window are freed first, since vLLM would cache them
        although the load leaves them unfilled.
        """
        for index, group in self._groups.items():
            if group.is_at_prompt_end:
                self._managers[index].remove_skipped_blocks(request.request_id, request.num_tokens)
        return self.table(blocks.get_block_ids())

    def up_to_state(self, table: Table, states: Iterable[tuple[int, int, int]]) -> tuple[Table, int]:
        """Returns the blocks to save up to the latest of `states`, and the token at which that state ends.

        Each state is a (group, block, tokens). A request's other blocks in a recurrent group are scratch space.
        """
        blocks = {(group, tokens): block for group, block, tokens in states}
        end = max((tokens for group, tokens in blocks if tokens % self._groups[group].block_size == 0), default=0)
        return {
            group.name: [blocks.get((index, at)) for at in range(group.block_size, end + 1, group.block_size)]
            if group.recurrent
            else table[group.name]
            for index, group in self._groups.items()
        }, end

    def up_to_last_state(self, request: Request, table: Table) -> tuple[Table, int]:
        """Like `up_to_state`, for the state that vLLM keeps from the last block that decoding filled.

        vLLM does not offer that state to connectors.
        """
        states = []
        for index, group in self._groups.items():
            manager = self._managers[index]
            if group.recurrent and releases.has("keep_decode_resume_state") and manager.keep_decode_resume_state:
                at = manager._decode_resume_block_idx(
                    request.id, request.confirmed_tokens, request._request.num_prompt_tokens
                )
                if at is not None and (blocks := table[group.name][at : at + 1]) and blocks[0] is not None:
                    states.append((index, blocks[0], (at + 1) * group.block_size))
        return self.up_to_state(table, states)

    def holds_state(self, request: Request, block_id: int, tokens: int) -> bool:
        """Whether a block that vLLM offered, perhaps a step ago, still has this request's state."""
        found, size = self._pool.blocks[block_id].block_hash, self._pool.hash_block_size
        expected = request._request.block_hashes[tokens // size - 1 : tokens // size]
        return found is not None and [get_block_hash(found)] == expected

    def _reset_around_saves(self) -> bool:
        """Resets vLLM's prefix cache as if kvplug used no blocks.

        vLLM refuses to reset, and so to sleep, while any block is in use. A reset only forgets the blocks' hashes, so
        the saves can go on.
        """
        ours = [*self._kept.values(), self._borrowed]
        for blocks in ours:
            self._pool.free_blocks(blocks)
        try:
            self.refused_reset = not self._reset()
            self.resets += not self.refused_reset
            return not self.refused_reset
        finally:
            for blocks in ours:
                self._pool.touch(blocks)


class BlockEvents:
    """Builds KV events with vLLM's own code, so that they have the same hashes and fields as vLLM's own events."""

    def __init__(self, engine: Engine, manager: Any) -> None:
        with interface():
            self._groups = {int(group.name): group for group in engine.groups}
            self._pool, self._kinds = manager.block_pool, manager.kv_cache_event_metadata
            self._build, self._extra_keys = releases.event_builders(self._pool, self._pool._build_block_stored_event)

    @staticmethod
    def are_wanted(manager: Any) -> bool:
        with interface():
            return bool(manager.block_pool.enable_kv_cache_events)

    @staticmethod
    def medium(is_pool: bool) -> str:
        return str(kv_events.MEDIUM_CPU if is_pool else kv_events.MEDIUM_STORAGE)

    def describe(self, request: Request, group: int, start: int, end: int) -> Any:
        """Describes the blocks of the tokens [start, end) for `stored` and `removed`. None if they have no hashes."""
        pool, own, size = self._pool, request._request, self._groups[group].block_size
        hashes = resolve_block_hashes(own.block_hashes, pool.hash_block_size, size)
        if len(hashes) < end // size:
            return None
        if self._groups[group].trim:  # only these blocks are stored
            start = end - -(-(self._groups[group].window or 0) // size) * size
        blocks, extra_keys, media = range(start // size, end // size), [], 0
        for block in blocks:
            keys, media = self._extra_keys(own, block * size, (block + 1) * size, media)
            extra_keys.append(keys)
        event = self._build(
            own,
            block_hashes=[maybe_convert_block_hash(hashes[block]) for block in blocks],
            parent_block_hash=maybe_convert_block_hash(hashes[blocks[0] - 1]) if start else None,
            start_token_idx=start,
            end_token_idx=end,
            block_size=size,
            kv_cache_group_id=group,
            extra_keys_list=extra_keys,
        )
        event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = self._kinds[group]
        return replace(event, token_ids=array("I", event.token_ids), session_id=None)

    def encode(self, blocks: Any) -> bytes:
        return msgspec.msgpack.encode(replace(blocks, token_ids=blocks.token_ids.tolist()))

    def decode(self, data: bytes) -> Any:
        """Reverses `encode`. Returns None for data that `encode` did not make."""
        try:
            event = msgspec.msgpack.decode(data, type=kv_events.BlockStored)
            return replace(event, token_ids=array("I", event.token_ids))
        except (msgspec.DecodeError, OverflowError):
            return None

    def stored(self, blocks: Any, medium: str) -> Any:
        return replace(blocks, token_ids=blocks.token_ids.tolist(), medium=medium)

    def removed(self, described: Iterable[Any], medium: str) -> list[Any]:
        by_group: dict[int, list[Any]] = defaultdict(list)
        for blocks in described:
            by_group[blocks.group_idx] += blocks.block_hashes
        return [kv_events.BlockRemoved(hashes, medium, group) for group, hashes in by_group.items()]


class Scheduled:
    """What vLLM has scheduled for one step."""

    def __init__(self, output: Any, pool: BlockPool) -> None:
        self._pool, self._blocks = pool, output.kv_connector_block_state
        self.tokens: Mapping[str, int] = output.num_scheduled_tokens
        self.admitted = releases.admitted(output)
        self.preempted: Iterable[str] = output.preempted_req_ids or ()
        self.has_sync_loads: bool = output.has_sync_kv_loads
        self.with_states: set[str] = self._blocks.boundary_state_offloads.keys() & self._blocks.req_ids

    def table(self, request_id: str) -> Table:
        return self._pool.table(self._blocks.get_block_ids(request_id))

    def up_to_state(self, request: Request) -> tuple[Table, int]:
        offered = self._blocks.boundary_state_offloads[request.id]
        states = [state for state in offered if self._pool.holds_state(request, *state[1:])]
        return self._pool.up_to_state(self.table(request.id), states)


class Metrics(metrics.KVConnectorPromMetrics):
    def __init__(self, described: Mapping[str, str], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._counters = {}
        for name, text in described.items():
            counter = self._counter_cls(name=f"vllm:kvplug_{name}", documentation=text, labelnames=self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: Mapping[str, int], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(count)
