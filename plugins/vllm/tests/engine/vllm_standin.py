"""vLLM's real config, scheduler and KV allocation around a stand-in for its model runner.

It runs what the CPU build cannot (drafts, overlapping steps, fp8, every layout), and starts in a moment. Each slot's
bytes are a function of the tokens that it depends on, and are checked whenever a request is admitted.
"""

import itertools
import pickle
import random
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import vllm_releases
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, MambaSpec
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache
from vllm_process import MODELS, arguments

import kvplug
from kvplug_vllm import releases

BLOCK = 16
DRAFTS = 3


def chain(tokens, state=0):
    return list(itertools.accumulate(tokens, lambda state, token: hash((state, token)) >> 1, initial=state))[1:]


def continuation(tokens, count):
    """What the stand-in generates."""
    state, generated = chain(tokens)[-1], []
    for _ in range(count):
        generated.append(10 + state % 1000)
        state = chain(generated[-1:], state)[0]
    return generated


def engine_config(transfer, drafts=False, **more):
    speculative = {"method": "eagle", "model": str(MODELS / "llama"), "num_speculative_tokens": DRAFTS}
    settings = {"block_size": BLOCK, "max_num_batched_tokens": 256, "enable_prefix_caching": True, **more}
    with vllm_releases.any_model_runner():
        return EngineArgs(
            **arguments("llama") | settings,
            speculative_config=speculative if drafts else None,
            kv_transfer_config=transfer and KVTransferConfig(**transfer),
        ).create_engine_config()


def setting(path, value):
    def edit(config):
        *parents, name = path.split(".")
        for parent in parents:
            config = getattr(config, parent)
        object.__setattr__(config, name, value)

    return {"edit": edit}


def recurrent_layers(prefix_caching=True):
    """For `more_layers`. The stand-in registers them, but cannot run them."""
    state = MambaSpec(block_size=BLOCK, shapes=((3, 64), (2, 8, 20)), dtypes=(torch.float16,) * 2)
    return [MambaManager.layer_config(state, enable_prefix_caching=prefix_caching)] * 2


@dataclass
class _Running:
    states: list
    computed: int
    tables: list


class StandIn:
    def __init__(
        self, transfer, *, blocks=400, window=None, drafts=False, overlap=False, layout="LBNHC", kernel_block=BLOCK,
        dtype=torch.float16, managers=(), edit=lambda config: None, more_layers=(), allocate=allocate_kv_cache,
        full_layers=2, rank=None, gpu=False, edit_scheduler=lambda config: None, **more,
    ):  # fmt: skip
        config = self.config = engine_config(transfer, drafts, **more)
        config.scheduler_config.async_scheduling = overlap
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks_override = layout, blocks
        config.model_config.max_model_len = min(4096, (blocks - 8) * BLOCK // (3 if managers else 2 if window else 1))
        edit(config)

        spec = AttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=8, dtype=dtype)
        policies = [FullAttentionManager.config()] * (full_layers + drafts) + list(managers)
        policies += [SlidingWindowManager.config(sliding_window=window)] * (2 + drafts) if window else []
        kinds = [*(vllm_releases.layer_config(policy, spec) for policy in policies), *more_layers]
        layers = {f"model.layers.{n}.attn": kind for n, kind in enumerate(kinds)}
        self._draft_layer = "model.layers.2.attn" if drafts else None
        scheduler_kv_config, kv_config = vllm_releases.plan(config, layers, 1 << 30)
        self._groups = groups = releases.groups(kv_config)
        config.cache_config.num_gpu_blocks = blocks
        self.tensors = allocate(kv_config, torch.device("cpu"), KVCacheLayout[layout], [kernel_block] * len(groups))
        self._kernel_block, self._rank = kernel_block, rank or kvplug.Rank()
        self._on_gpu = gpu
        self.in_zeroing = self.in_forward = lambda metadata: None

        self.worker = transfer and KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_config)
        edit_scheduler(config)
        kind = AsyncScheduler if overlap else Scheduler
        self.scheduler = kind(
            config, scheduler_kv_config, StructuredOutputManager(config), BLOCK, **vllm_releases.COLLECT_STATS
        )
        if transfer:
            self.start_worker()
        self._hasher = vllm_releases.block_hasher(config, BLOCK)
        self._running, self._in_flight, self._ids = {}, deque(), itertools.count()
        self._overlap, self._drafts, self._random = overlap, drafts, random.Random(0)
        self.cached, self.replies, self.stats = {}, {}, []

    def start_worker(self):
        with mock.patch("vllm.distributed.kv_transfer.kv_transfer_state._KV_CONNECTOR_AGENT", self.worker):
            self.worker.register_kv_caches(self.tensors)
        tp = SimpleNamespace(rank_in_group=self._rank.tp, world_size=self._rank.tp_size)
        pp = SimpleNamespace(rank_in_group=self._rank.pp, world_size=self._rank.pp_size)
        with mock.patch.multiple("vllm.distributed.parallel_state", _TP=tp, _PP=pp), ExitStack() as stack:
            if self._on_gpu:  # as far as the connector can tell
                gpu = {"is_cpu": lambda: False, "get_device_capability": lambda: (9, 0)}
                stack.enter_context(mock.patch.multiple(current_platform, **gpu))
            hello = vllm_releases.make_ready(self.worker)
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): hello})

    def add(self, tokens, count=4, params=None, sampling=None, **more):
        extra = {"kv_transfer_params": params} if params else None
        sampling = SamplingParams(max_tokens=count, ignore_eos=True, extra_args=extra, **sampling or {})
        request = Request(f"r{next(self._ids)}", tokens, sampling, None, block_hasher=self._hasher, **more)
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def ask(self, tokens, count=4, **more):
        """With vLLM's own cache empty. Returns the tokens that were not computed."""
        assert self.scheduler.reset_prefix_cache()
        request = self.add(tokens, count, **more)
        self.run()
        self.check(request)
        return self.cached[request.request_id]

    def check(self, request):
        prompt = list(request.all_token_ids[: request.num_prompt_tokens])
        assert list(request.output_token_ids) == continuation(prompt, request.max_tokens)

    def run(self, until=lambda: False):
        while (self.scheduler.has_requests() or self._in_flight) and not until():
            self.step()

    def step(self):
        if self.scheduler.has_requests():
            output = self.scheduler.schedule()
            self._in_flight.append((output, self.execute(output)))
        if len(self._in_flight) > self._overlap or not self.scheduler.has_requests():
            self.deliver(*self._in_flight.popleft())

    def deliver(self, output, result):
        for outputs in self.scheduler.update_from_output(output, result).values():
            self.replies |= {each.request_id: each.kv_transfer_params for each in outputs.outputs}
            if outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                self.stats.append(outputs.scheduler_stats.kv_connector_stats)
        if self._drafts and not self._overlap:
            self.scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, [[0] * DRAFTS for _ in result.req_ids]))

    def count(self, name):
        return sum(stats.get(name, 0) for stats in self.stats)

    @property
    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - pool.get_num_free_blocks() - 1

    def execute(self, output):
        metadata = pickle.loads(pickle.dumps(output.kv_connector_metadata))
        if self.worker:
            self.worker.handle_preemptions(metadata)
            self.in_zeroing(metadata)
            self.worker.bind_connector_metadata(metadata)
        self.in_forward(metadata)
        known = output.scheduled_cached_reqs
        for request_id, more in zip(known.req_ids, known.new_block_ids, strict=True):
            for table, ids in zip(self._running[request_id].tables, more or (), strict=False):
                table += ids
        admitted = vllm_releases.admitted(self.scheduler, output)
        for request_id, tokens, computed, tables in admitted:
            self._running[request_id] = _Running(chain(tokens), computed, [list(ids) for ids in tables])
            self.cached[request_id] = computed
        ids = list(output.num_scheduled_tokens)
        sampled = [self._forward(output, request_id) for request_id in ids]
        for request_id, _, computed, _ in admitted:
            self._verify(self._running[request_id], computed)
        return vllm_releases.runner_output(ids, sampled, self.run_hooks(output))

    def run_hooks(self, output):
        if not (worker := self.worker):
            return None
        worker.start_load_kv(None)
        worker.wait_for_save()
        results = worker.get_transfer_results(output.finished_req_ids)
        metadata = worker.build_connector_worker_meta()
        worker.clear_connector_metadata()
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=metadata,
        )

    def _forward(self, output, request_id):
        running, drafts = self._running[request_id], len(output.scheduled_spec_decode_tokens.get(request_id, ()))
        start, end = running.computed, running.computed + output.num_scheduled_tokens[request_id]
        running.computed, sampled = end - self._random.randint(0, drafts), []
        while len(running.states) <= running.computed:
            sampled.append(10 + running.states[-1] % 1000)
            running.states += chain(sampled[-1:], running.states[-1])
        for layer, _, table in self._layers(running):
            self._access(layer, table, start, self._expected(layer, running, start, running.computed), write=True)
            self._access(layer, table, running.computed, [-1] * (end - running.computed), write=True)  # rejected drafts
        return sampled

    def _verify(self, running, end):
        for layer, group, table in self._layers(running):
            start = max(end - group.sliding_window_reach, 0) if group.manager_cls is SlidingWindowManager else 0
            assert self._access(layer, table, start, self._expected(layer, running, start, end)), f"wrong KV in {layer}"

    def _layers(self, running):
        for group, table in zip(self._groups, running.tables, strict=True):
            yield from ((layer, group, table) for layer in group.layer_names)

    def _expected(self, layer, running, start, end):
        ahead = layer == self._draft_layer
        return [state ^ hash(int(layer.split(".")[2])) for state in running.states[start + ahead : end + ahead]]

    def _access(self, layer, table, start, states, write=False):
        if not states:
            return True
        positions = torch.arange(start, start + len(states))
        slots = torch.tensor(table)[positions // BLOCK] * BLOCK + positions % BLOCK
        cells, where = (
            self.tensors[layer].view(torch.int64),
            (slots // self._kernel_block, slice(None), slots % self._kernel_block),
        )
        values = torch.tensor(states)[:, None, None] ^ torch.arange(2 * cells.shape[3]).view(2, -1) << 8
        if write:
            cells[where] = values
        return torch.equal(cells[where], values)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.scheduler.shutdown()
        if self.worker:
            self.worker.shutdown()
