"""Lets the stand-ins, which are written for 0.35, drive the planner and scheduler of every release."""

import dataclasses
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.config import VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput

from kvplug_vllm.releases import RELEASE

if RELEASE >= 33:
    from vllm.v1.core import kv_cache_planning as planning

COLLECT_STATS = {"collect_stats" if RELEASE >= 35 else "log_stats": True}

_SPECS = {
    "FullAttentionManager": ("FullAttentionSpec", "MLAAttentionSpec"),
    "SlidingWindowManager": ("SlidingWindowSpec", "SlidingWindowMLASpec"),
    "SinkFullAttentionManager": ("SinkFullAttentionSpec",),
    "ChunkedLocalAttentionManager": ("ChunkedLocalAttentionSpec",),
    "CircularBufferManager": ("CircularBufferSpec",),
    "RSWAManager": ("RSWASpec",),
    "MambaManager": ("MambaSpec",),
}


def only_from(release, reason):
    return pytest.mark.skipif(release > RELEASE, reason=f"before vLLM 0.{release}, {reason}")


def only_before(release, reason):
    return pytest.mark.skipif(release <= RELEASE, reason=f"from vLLM 0.{release}, {reason}")


def layer_config(policy, spec):
    """Before 0.35 a layer has only a spec, whose class and fields say what the policy does."""
    if RELEASE >= 35:
        return specs.KVCacheLayerConfig(policy, spec)
    kind = getattr(specs, _SPECS[policy.manager][-isinstance(spec, specs.MLAAttentionSpec)])
    given = {**vars(spec), **policy.params}
    given["mamba_cache_mode"] = "align" if given.get("enable_prefix_caching") else "none"
    given["bounded_replay"] = bool(given.get("bounded_replay") or given.get("rebuilt_by_replay"))
    return kind(**{field.name: given[field.name] for field in dataclasses.fields(kind) if field.name in given})


if RELEASE < 35:
    _base = managers.SingleTypeKVCacheManager
    _base.config = classmethod(lambda kind, **params: SimpleNamespace(manager=kind.__name__, params=params))
    _base.layer_config = classmethod(lambda kind, spec, **params: layer_config(kind.config(**params), spec))


@contextmanager
def any_model_runner():
    """The runner here is a stand-in, so vLLM must not refuse what its own runner on a CPU lacks."""
    checks = ["_validate_model_runner"] if RELEASE >= 34 else ["_validate_v1_model_runner", "_validate_v2_model_runner"]
    with mock.patch.multiple(VllmConfig, **dict.fromkeys(checks, mock.DEFAULT)):
        yield


def plan(config, layers, memory):
    """The scheduler's KV config, and the worker's."""
    if RELEASE < 33:
        (worker,) = utils.get_kv_cache_configs(config, [layers], [memory])
        return utils.generate_scheduler_kv_cache_config([worker]), worker
    arguments = config, [layers], [memory], planning.get_global_kv_cache_groups(config, [layers])
    if RELEASE >= 36:
        scheduler, (worker,) = planning.plan_kv_cache(*arguments)
        return scheduler, worker
    (worker,) = planning.get_kv_cache_configs(*arguments)
    return utils.generate_scheduler_kv_cache_config([worker]), worker


def block_hasher(config, block_size):
    utils.init_none_hash(sha256)
    lookahead = [config.num_hash_lookahead_tokens] if RELEASE >= 33 else []
    return utils.get_request_block_hasher(block_size, sha256, *lookahead)


def make_ready(worker):
    if RELEASE >= 35:
        worker.on_kv_cache_ready()
    return worker.get_handshake_metadata()


def admitted(scheduler, output):
    """(id, tokens, computed tokens, block tables) of each request that starts or resumes."""
    found = [(new.req_id, new.num_computed_tokens, new.block_ids) for new in output.scheduled_new_reqs]
    known = output.scheduled_cached_reqs
    rows = zip(known.req_ids, known.num_computed_tokens, known.new_block_ids, strict=True)
    found += [row for row in rows if row[0] in getattr(known, "resumed_req_ids", ())]
    return [(name, list(scheduler.requests[name].all_token_ids), *rest) for name, *rest in found]


def runner_output(ids, sampled, connector_output):
    index = {"req_id_to_index": {name: at for at, name in enumerate(ids)}} if RELEASE < 34 else {}
    return ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled, kv_connector_output=connector_output, **index)
