"""TensorRT-LLM's executor loop, as far as a connector sees it, with the runtime's own checks as assertions.

Every rank runs one. Its model reads all of a request's earlier KV in every pass, and raises on a wrong byte.
"""

import hashlib
import importlib
import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace as Fields

import torch
import trtllm_modules

T, LAYERS, HEADS, HEAD_SIZE, JUNK = 32, 2, 2, 4, -21846
PROMPT = random.Random(0).choices(range(900), k=300)
STREAM = Fields(synchronize=lambda: None, wait_stream=lambda _: None, wait_event=lambda _: None)


@dataclass(frozen=True)
class Variation:
    generation: str = "G3"
    manager_v2: bool = False
    lookups_first: bool = False
    overlap: bool = False
    chunk: int = 10**6
    layer_hooks: bool = True
    most_honoured: int = 10**6


@dataclass(eq=False)
class Request:
    tokens: list
    outputs: int = 4
    local: int = 0
    """What the engine's own prefix cache has of it."""
    fields: dict = field(default_factory=dict)
    hidden: str = ""
    """Something else that its KV depends on."""

    def __post_init__(self):
        self.tokens = list(self.tokens)
        self.prompt_length, self.sampled, self.loaded = len(self.tokens), 0, 0
        self.failed_loads = 0
        self.reset()

    def reset(self):
        self.state, self.blocks, self.position, self.offered = "new", [], 0, 0
        self.told_tokens = self.told_blocks = 0


def write_model(folder, **config):
    shape = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": HEADS * HEAD_SIZE}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**shape, "vocab_size": 1000, **config}))
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder


def arguments(model, kv=None, **more):
    kv_config = Fields(
        **{
            "tokens_per_block": T,
            "enable_block_reuse": True,
            "enable_partial_reuse": False,
            "dtype": "auto",
            **(kv or {}),
        }
    )
    return Fields(**{"model": model, "tensor_parallel_size": 1, "kv_cache_config": kv_config, **more})


class Driver:
    def __init__(self, llm_args, variation=None, ranks=None, classes=None, latent=False, block_size=T):
        self.varied, self.ranks = variation or Variation(), ranks or trtllm_modules.Ranks()
        module = trtllm_modules.install(self.varied.generation, self.ranks)
        connector = classes(module) if classes else importlib.import_module("kvplug_trtllm")
        worker, scheduler = connector.Worker, connector.Scheduler
        llm_args.enable_chunked_prefill = self.varied.chunk < 1000
        with ThreadPoolExecutor(2) as threads:
            made = threads.submit(worker, llm_args), None if self.ranks.rank else threads.submit(scheduler, llm_args)
        self._frees_early = not self.varied.manager_v2 or llm_args.kv_cache_config.enable_partial_reuse
        self.worker, self.scheduler = (future and future.result() for future in made)
        self._takes_failed_loads = self.varied.generation == "G4" and self.worker.reports_failed_loads is True
        assert self.varied.manager_v2 or not self._takes_failed_loads, "only cache manager V2 restarts requests"
        self.worker.register_forward_pass_callable()
        self._size, self._shard = block_size, 0 if latent else self.ranks.rank
        heads = 1 if latent else HEADS // llm_args.tensor_parallel_size
        self._pool = torch.full((128, LAYERS, 2 - latent, heads, block_size, HEAD_SIZE), JUNK, dtype=torch.int16)
        self._register(self._pool.flatten(3).view(torch.float16))
        if hasattr(self.scheduler, "wait_for_initialization"):
            self.scheduler.wait_for_initialization()
        self.free = random.Random(0).sample(range(128), 128)
        self.requests, self._numbers, self._unsampled = {}, 0, []
        self._freed_early = []
        self._announce, self._awaited, self._done = (([], []) for _ in range(3))  # each of saves, then loads

    def add(self, request):
        self._numbers += 1
        request.id = self._numbers
        self.requests[request.id] = request
        return request

    def run(self, *requests):
        """Returns how many tokens of each were loaded."""
        for request in requests:
            self.add(request)
        while self.requests:
            self.step()
        return [request.loaded for request in requests]

    def cancel(self, request, *, tell=False):
        self._finish(request) if tell else self._release(request)

    def replay(self, request):
        self._free(request)
        request.reset()
        request.prompt_length = len(request.tokens)

    def close(self):
        self.worker.shutdown()

    def step(self, *, after_lookups=lambda: None, in_pass=lambda: None):
        batch = [r for r in self.requests.values() if r.state in ("new", "running") and r.sampled < r.outputs]
        if batch:
            self._admit([request for request in batch if request.state == "new"])
            after_lookups()
            batch = [request for request in batch if request.state == "running"]
            output = Fields(new_requests=[], cached_requests=[])
            for request in batch:
                (output.cached_requests if request.told_tokens else output.new_requests).append(self._entry(request))
            metadata = self._on_leader(lambda: self.scheduler.build_connector_meta(output))
            self.worker.bind_connector_meta(pickle.loads(pickle.dumps(metadata)))
            self.worker.start_load_kv(STREAM)
            for number in self.worker.take_failed_load_requests() if self._takes_failed_loads else ():
                batch.remove(self.requests[number])
                self._restart(self.requests[number])
        sampled = []
        if batch:
            in_pass()
            sampled = self._forward(batch)
        if self.varied.overlap:
            sampled, self._unsampled = self._unsampled, sampled
        for request, token in sampled:
            if request.id in self.requests:
                request.tokens.append(token)
                if request.sampled == request.outputs and request not in dict(self._unsampled):
                    self._finish(request)
        self._poll()

    def _restart(self, request):
        assert len(self.ranks.allgather(None)) == 1, "a rank cannot restart a request by itself"
        request.failed_loads += 1
        self.worker.drop_bound_saves([request.id])
        self.scheduler.request_reset(self._shown(request))
        self.replay(request)

    def _register(self, tensor):
        if not self.varied.manager_v2:
            return self.worker.register_kv_caches(tensor)
        rows = [layer.flatten(1) for layer in tensor.unbind(1)]
        regions = [
            Fields(
                size=row[0].nbytes, stride=2 * row.stride(0), as_tensor=row.view, buffers=[Fields(layer_id=n, role="")]
            )
            for n, row in enumerate(rows)
        ]
        group = Fields(layer_group_id=0, window_size=None, regions=regions)
        return self.worker.register_kv_cache_layout(Fields(tokens_per_block=self._size, groups=[group]))

    def _on_leader(self, call):
        return self.ranks.allgather(call() if self.scheduler else None)[0]

    def _shown(self, request, from_python=True):
        """A new object each time. Cache manager V1 looks up with the C++ one, which lacks the py_ attributes."""
        salt = {"G1": {}, "G2": {"cache_salt_id": None}}.get(self.varied.generation, {"cache_salt": None})
        fields = {name: value for name, value in request.fields.items() if from_python or not name.startswith("py_")}
        if request.failed_loads:
            fields["py_connector_load_failed"] = True
        tokens = {"get_tokens": lambda _: list(request.tokens), "get_num_tokens": lambda _: len(request.tokens)}
        return Fields(**{"request_id": request.id, "lora_task_id": None, **tokens, **salt, **fields})

    def _admit(self, requests):
        for group in [requests] if self.varied.lookups_first else [[request] for request in requests]:
            for request in group:
                self._look_up(request)
            for request in group if self.scheduler else ():
                self.scheduler.update_state_after_alloc(self._shown(request), list(request.blocks))

    def _look_up(self, request):
        shown = self._shown(request, self.varied.manager_v2)
        offered, parks = self._on_leader(lambda: self.scheduler.get_num_new_matched_tokens(shown, request.local))
        assert offered or not parks
        assert request.local + offered < request.prompt_length
        request.loaded = min(offered, self.varied.most_honoured)
        request.position, request.offered = request.local + request.loaded, 0 if parks else request.loaded
        self._allocate(request, self._next_end(request) if self.varied.manager_v2 else request.prompt_length)
        self._write(request, 0, request.local)
        request.state = "loading" if parks else "running"
        if parks:
            self._announce[1].append(request.id)

    def _next_end(self, request):
        in_prefill = request.position < request.prompt_length
        return min(request.position + self.varied.chunk, request.prompt_length) if in_prefill else request.position + 1

    def _allocate(self, request, tokens):
        while len(request.blocks) * self._size < tokens:
            request.blocks.append(self.free.pop())

    def _entry(self, request):
        self._allocate(request, end := self._next_end(request))
        in_prefill = request.position < request.prompt_length
        entry = Fields(
            request_id=request.id,
            new_tokens=request.tokens[request.told_tokens :],
            new_block_ids=request.blocks[request.told_blocks :],
            computed_position=request.position - request.offered if in_prefill else len(request.tokens) - 1,
        )
        if self.varied.generation != "G1":
            entry.num_scheduled_tokens = end - request.position
        request.told_tokens, request.told_blocks, request.offered = len(request.tokens), len(request.blocks), 0
        return entry

    def _forward(self, batch):
        for layer in range(LAYERS * self.varied.layer_hooks):
            self.worker.wait_for_layer_load(layer, STREAM)
            self.worker.save_kv_layer(layer, STREAM)
        sampled = []
        for request in batch:
            start, request.position = request.position, self._next_end(request)
            if type(self.worker).__module__.startswith("kvplug"):
                found = self._pool[self._slots(request, 0, start)]
                assert torch.equal(found, self._kv(request, start)), f"request {request.id} read wrong KV"
            self._write(request, start, request.position)
            if request.position >= request.prompt_length:
                request.sampled += 1
                sampled.append((request, (sum(self._all_tokens(request)) + request.position) % 1000))
        self.worker.wait_for_save(STREAM)
        return sampled

    def _all_tokens(self, request):
        return request.tokens + [token for other, token in self._unsampled if other is request]

    def _slots(self, request, start, end):
        positions, all_ = torch.arange(start, end), slice(None)
        return torch.tensor(request.blocks)[positions // self._size], all_, all_, all_, positions % self._size

    def _write(self, request, start, end):
        self._pool[self._slots(request, start, end)] = self._kv(request, end)[start:]

    def _kv(self, request, end):
        shape = (end, *self._pool.shape[1:4], HEAD_SIZE)
        state = hashlib.shake_128(repr((self._shard, request.fields, request.hidden)).encode())
        data = bytearray(2)
        for token in self._all_tokens(request)[:end]:
            state.update(b"%d," % token)
            data += state.digest(2 * torch.Size(shape[1:]).numel())
        return torch.frombuffer(data, dtype=torch.int16)[1:].view(shape)

    def _finish(self, request):
        if self._on_leader(lambda: self.scheduler.request_finished(self._shown(request), list(request.blocks))):
            request.state = "saving"
            self._announce[0].append(request.id)
            self._freed_early += [request] * self._frees_early
        else:
            self._release(request)

    def _poll(self):
        announced, self._announce = self._announce, ([], [])
        returned = self.worker.get_finished(*map(list, announced))
        for new, awaited, done, numbers in zip(announced, self._awaited, self._done, returned, strict=True):
            awaited += new
            for number in numbers:
                assert number in awaited, "an id was returned twice, or before it was passed in"
                awaited.remove(number)
                done.append(number)
        while self._freed_early:  # the engine pins its reuse tree's blocks, which may be twins of the request's
            self._pool[self._freed_early.pop().blocks] = JUNK
        by_rank = self.ranks.allgather(self._done)
        for kind, done in enumerate(self._done):
            for number in sorted(set(done).intersection(*(other[kind] for other in by_rank))):
                done.remove(number)
                self.requests[number].state = "running"
                if kind == 0:
                    self._release(self.requests[number])

    def _release(self, request):
        self._free(request)
        del self.requests[request.id]

    def _free(self, request):
        self._pool[request.blocks] = JUNK
        self.free += request.blocks
