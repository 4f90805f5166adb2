"""vLLM's real planner, allocator and scheduler around kinds of KV that no model on a CPU has. No bytes are checked."""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import vllm_releases
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayout, MLAAttentionSpec
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache
from vllm_process import transfer
from vllm_standin import engine_config

from kvplug_vllm import releases

GENERATED = 7


class Rig:
    def __init__(self, extra, layers, block_size, batch=2048, blocks=3000, context_shares=1, **more):
        config = engine_config(transfer(extra), block_size=block_size, max_num_batched_tokens=batch, **more)
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        config.parallel_config.decode_context_parallel_size = context_shares
        config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks_override = "BLHNC", blocks
        scheduler_kv, kv = vllm_releases.plan(config, layers, 1 << 36)
        config.cache_config.num_gpu_blocks = blocks
        whole, hashed = utils.resolve_kv_cache_block_sizes(scheduler_kv, config)
        manager = StructuredOutputManager(config)
        self.scheduler = Scheduler(config, scheduler_kv, manager, block_size=whole, hash_block_size=hashed)

        sizes = [group.block_size for group in releases.groups(kv)]
        tensors = allocate_kv_cache(kv, torch.device("cpu"), KVCacheLayout.BLHNC, sizes)
        self.workers, hellos = [], {}
        for rank in range(context_shares):
            self.workers.append(worker := KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv))
            worker.register_kv_caches(tensors)
            tp, pp = (SimpleNamespace(rank_in_group=at, world_size=of) for at, of in ((rank, context_shares), (0, 1)))
            with mock.patch.multiple("vllm.distributed.parallel_state", _TP=tp, _PP=pp):
                hellos[0, rank] = vllm_releases.make_ready(worker)
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(hellos)
        self._hasher, self._ids = vllm_releases.block_hasher(config, hashed), itertools.count()

    def ask(self, tokens, count=1, forget=True):
        """How many tokens were not computed. With `forget`, vLLM's own cache is emptied first."""
        assert not forget or self.scheduler.reset_prefix_cache()
        sampling = SamplingParams(max_tokens=count, ignore_eos=True)
        request = Request(str(next(self._ids)), tokens, sampling, None, block_hasher=self._hasher)
        self.scheduler.add_request(request)
        while self.scheduler.has_requests():
            step = self.scheduler.schedule()
            for new in step.scheduled_new_reqs:
                cached = new.num_computed_tokens
            ids = list(step.num_scheduled_tokens)
            sampled = [[GENERATED] * (request.num_computed_tokens >= request.num_tokens) for _ in ids]
            self.scheduler.update_from_output(step, vllm_releases.runner_output(ids, sampled, self._run(step)))
        return cached

    def _run(self, step):
        received, failed, results = set(), set(), None
        for worker in self.workers:
            worker.bind_connector_metadata(step.kv_connector_metadata)
            worker.start_load_kv(None)
            worker.wait_for_save()
            worker._worker._worker.wait()  # so that all ranks report in the same step
            done = worker.get_transfer_results(step.finished_req_ids)
            received, failed = received | done.finished_recving, failed | done.failed_recving
            own = worker.build_connector_worker_meta()
            results = results.aggregate(own) if results else own
            worker.clear_connector_metadata()
        assert not failed
        return KVConnectorOutput(finished_recving=received, kv_connector_worker_meta=results)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.scheduler.shutdown()
        for worker in self.workers:
            worker.shutdown()


def deepseek_v4(replay=False):
    """A layer that compresses by 4 and one by 128, with the caches that vLLM declares for them in fp8."""

    def spec(block, head, dtype=torch.uint8, **more):
        shape = {"block_size": block, "num_kv_heads": 1, "max_tp_shards": 1, "head_size": head}
        return MLAAttentionSpec(**shape, dtype=dtype, alignment=576, **more)

    def state(block, head, tokens):
        return window(spec(block, head, torch.float32), sliding_window=tokens, rebuilt_by_replay=replay)

    packed, layers = {"state_content_bytes": 584, "cache_dtype_str": "fp8_ds_mla", "model_version": "deepseek_v4"}, {}
    full, window = FullAttentionManager.layer_config, SlidingWindowManager.layer_config
    for number, ratio in enumerate([4, 128]):
        name = f"model.layers.{number}.attn"
        layers[name] = full(spec(256, 512, tokens_per_state=ratio, **packed))
        layers[f"{name}.swa"] = window(spec(64, 512, **packed), sliding_window=128, bounded_replay=replay)
        if ratio == 4:
            layers[f"{name}.indexer"] = full(spec(256, 132, tokens_per_state=4))
            layers[f"{name}.state"], layers[f"{name}.indexer_state"] = state(4, 2048, 8), state(4, 512, 8)
        else:
            layers[f"{name}.state"] = state(8, 1024, 128)
    return layers
