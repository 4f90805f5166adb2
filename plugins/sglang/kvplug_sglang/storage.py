"""The HiCache storage backend. SGLang makes one for each rank, and calls it from three threads at once."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch

import kvplug
from kvplug.connector import (
    inline_config,
    log_start,
    log_through,
    revision_of,
    warn_if_not_shared,
    warn_if_pool_is_small,
)
from kvplug_sglang import hits, internals, pools, releases
from kvplug_sglang.decode import DecodeLookups
from kvplug_sglang.launch import STAYING_OFF
from kvplug_sglang.plugin import BACKEND

log = logging.getLogger("kvplug")
log_through("sglang", names_level=True)

T = TypeVar("T")

_MAIN = "kv"
_MIN_ADVISED_PAGE_SIZE = 16
_SET_APART = "its weights or their version were updated, so it uses keys of its own until it restarts"
# SGLang's own keys in the extra config. SGLang removes most of them, but not when a decode worker saves its answers.
_SGLANGS_KEYS = (
    *BACKEND,
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
    "hicache_storage_pass_prefix_keys",
)


class KVPlugStorage(internals.Storage):
    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, kwargs: object = None) -> None:
        extra = storage_config.extra_config or {}
        if not extra.get("interface_v1"):
            raise kvplug.ConfigError('kvplug needs "interface_v1": 1 in the extra config; see `kvplug launch-args`')
        self._storage, self._engine = storage_config, internals.read_engine()
        self._config = inline_config({key: value for key, value in extra.items() if key not in _SGLANGS_KEYS})
        self._name = self._config.model_name or self._engine.path
        self._is_replicated = releases.is_replicated(storage_config)
        self._decode_lookups = DecodeLookups() if self._engine.is_decode_worker else None
        # If one rank stored replicated KV for all ranks, the pools on other hosts would not get it.
        self.requires_rank_local_backup = self._engine.placement.spans_hosts
        self._models: dict[str, kvplug.Model] = {}
        self._tell_status: Callable[[], object] | None = None
        """Registers once more, so that `kvplug status` says that this engine shares no KV."""
        self._waiting: dict[str, tuple[Any, kvplug.PagedKV]] = {}
        """Host pools that SGLang registered before the cache was opened."""
        self._cache: kvplug.Cache | None = None
        """Stays None if kvplug is off. Every page then misses, and no write is kept."""
        self._off_reason = internals.why_off()
        if self._off_reason:
            log.warning(STAYING_OFF, self._off_reason)
            return
        internals.check_model()
        placement = self._engine.placement
        if self._is_replicated and placement.spans_hosts and storage_config.tp_size > placement.ranks_per_stage:
            releases.check_replicated_kv_across_hosts()
        self._revision = revision_of(self._config, self._engine.weights, self._engine.run)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        if mem_pool_host.page_size < _MIN_ADVISED_PAGE_SIZE:
            log.warning("each page has a key, so --page-size %d is slow; use 64", mem_pool_host.page_size)
        self._add(_MAIN, mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name != _MAIN:
            self._add(str(host_pool_name), host_pool)

    def on_host_pools_registered(self) -> None:
        """The cache is opened only now, since a private server's pool is sized for the KV of all of SGLang's pools."""
        if self._off_reason or self._cache:
            return
        ranks, all_ranks_bytes, bytes_in_pool = self._engine.placement.ranks, 0, 0
        for pool, kv in self._waiting.values():
            rank_bytes = round(kv.layout.block_bytes * kv.block_count * pools.device_share(pool, self.mem_pool_host))
            all_ranks_bytes += rank_bytes * ranks
            bytes_in_pool += rank_bytes * (max(ranks // self._storage.tp_size, 1) if kv.layout.replicated else ranks)
        name = f"sglang {self._engine.run}"
        self._cache = kvplug.Cache(self._config, private_server=name, engine_kv_bytes=all_ranks_bytes)
        for name, (_, kv) in self._waiting.items():
            self._register(self._cache, name, kv)
        self._waiting.clear()
        storage = self._storage
        if not (storage.tp_rank or storage.pp_rank or storage.attn_cp_rank or storage.dp_rank):
            if models := list(self._models.values()):
                log_start(self._cache, models, self._revision, local_ranks=self._local_ranks())
            if self._config.tp_shards:
                log.warning("`tp_shards` is ignored: SGLang engines share KV only at equal tensor-parallel sizes")
            warn_if_pool_is_small(self._cache, bytes_in_pool)
            warn_if_not_shared(self._cache, self._name, self._revision)

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return self._look_up(lambda: self._leading_pages(keys), 0)

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: object = None) -> Any:
        return self._look_up(lambda: self._hit_in_pools(keys, pool_transfers or ()), internals.Result(0, {}, []))

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        return self._move(_MAIN, keys, host_indices, storing=False)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        return self._move(_MAIN, keys, host_indices, storing=True)

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: object = None) -> dict[str, list[bool]]:
        return self._move_pools(transfers, storing=False)

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: object = None) -> dict[str, list[bool]]:
        return self._move_pools(transfers, storing=True)

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def clear(self) -> None:
        if self._cache:
            self._cache.clear(model=self._name)

    def close(self) -> None:
        if self._decode_lookups:
            self._decode_lookups.close()
        if self._cache:
            self._cache.close()

    def get(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("with interface_v1, SGLang passes no flat pages")

    set = batch_get = batch_set = get

    def _add(self, name: str, pool: Any) -> None:
        if self._off_reason or pools.is_logical(pool):
            return
        is_multi_head_draft = internals.is_multi_head_draft(name, pool)
        if is_multi_head_draft and self._is_replicated and self._storage.tp_size > 1:
            releases.check_multi_head_draft_beside_replicated_kv()
        kv = pools.paged(
            pool,
            releases.slots_per_key(pool),
            # These two differ by rank even where the main pool does not.
            replicated=self._is_replicated and not (name == "mamba" or is_multi_head_draft),
            layers=[str(getattr(self.mem_pool_host, end, "")) for end in ("start_layer", "end_layer")],
        )
        if self._cache:
            self._register(self._cache, name, kv)
        else:
            self._waiting[name] = pool, kv

    def _register(self, cache: kvplug.Cache, name: str, kv: kvplug.PagedKV) -> None:
        """Each pool is a model of its own, since SGLang may add one while it runs."""
        storage, main = self._storage, self.mem_pool_host
        # SGLang's name for the format begins with the served name, which by default is the model's path.
        page_format = storage.model_name
        if self._config.model_name is not None:
            page_format = (page_format or "").removeprefix(self._engine.served_name)
        register = partial(
            cache.register,
            self._name,
            revision=self._revision,
            kv={name: kv},
            engine="sglang",
            settings={**self._engine.settings, "pool": name, "format": page_format, "page": main.page_size},
            rank=kvplug.Rank(
                tp=storage.tp_rank,
                tp_size=storage.tp_size,
                pp=storage.pp_rank,
                pp_size=storage.pp_size,
                cp=storage.attn_cp_rank,
                cp_size=storage.attn_cp_size,
            ),
            chunk_tokens=1,
            instance=self._engine.run,
            local_ranks=self._local_ranks(),
            served_name=self._engine.served_name or "",
        )
        if not self._models:
            self._tell_status = partial(register, set_apart=_SET_APART)
        self._models[name] = register()

    def _local_ranks(self) -> int:
        """With data-parallel attention, several of a host's processes register as the same rank."""
        storage, placement = self._storage, self._engine.placement
        return int(placement.stages * min(placement.ranks_per_stage, storage.tp_size * storage.attn_cp_size))

    def _keys(self, model: kvplug.Model, keys: Sequence[str]) -> kvplug.Keys:
        """kvplug's keys for SGLang's. Once the weights have changed, they are keys that no other engine has."""
        state = internals.weights_state()
        if state and (tell_status := self._tell_status):
            self._tell_status = None
            with suppress(kvplug.UnavailableError):
                tell_status()
        # SGLang hides a request's own salt inside its keys, so the tenant is never known here.
        return model.opaque_keys(keys, salt=state and f"{self._engine.run} {state}").without_tenant()

    def _look_up(self, lookup: Callable[[], T], miss: T) -> T:
        return self._decode_lookups.run(lookup, miss) if self._decode_lookups else lookup()

    def _leading_pages(self, keys: Sequence[str]) -> int:
        return hits.leading(self._present(_MAIN, keys)) if _MAIN in self._models else 0

    def _hit_in_pools(self, keys: Sequence[str], transfers: Sequence[Any]) -> Any:
        is_logical = _MAIN not in self._models and any(map(hits.limits_hit, transfers))
        pages = len(keys) if is_logical else self._leading_pages(keys)
        ends, found = set(range(1, pages + 1)), {_MAIN: pages}
        for transfer in transfers:
            its_ends = hits.pool_ends(transfer, self._present(transfer.name, keys[:pages]))
            found[transfer.name] = max(its_ends, default=0)
            if hits.limits_hit(transfer):
                ends.intersection_update(its_ends)
        return internals.Result(max(ends, default=0), found, sorted(ends))

    def _present(self, name: str, keys: Sequence[str]) -> list[bool]:
        if self._cache is None:
            return [False] * len(keys)
        model = self._models[name]
        # Every rank asks, so only the first rank's lookup is counted.
        is_first = not (model.rank.tp or model.rank.pp or model.rank.cp)
        return model.exists(self._keys(model, keys), as_lookup=is_first and name == _MAIN)

    def _move(self, name: str, keys: Sequence[str], slots: torch.Tensor | None, storing: bool) -> list[bool]:
        if self._cache is None:
            return [False] * len(keys)
        if not keys or (name == _MAIN and name not in self._models):
            return [True] * len(keys)
        model = self._models[name]
        pages = pools.pages_of(slots, len(keys), model.chunk_tokens)
        if storing:
            return model.put(self._keys(model, keys), pages).result()
        # All pools hold the same tokens, so only one pool counts them as loaded.
        counting = _MAIN if _MAIN in self._models else next(iter(self._models))
        return model.get(self._keys(model, keys), pages, counted=name == counting).result()

    def _move_pools(self, transfers: Sequence[Any], storing: bool) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:  # one pool may appear in several transfers
            moved = self._move(transfer.name, transfer.keys or (), transfer.host_indices, storing)
            results.setdefault(transfer.name, []).extend(moved)
        return results
