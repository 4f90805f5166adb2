"""Real vLLM, in processes of its own."""

import hashlib
import json
import multiprocessing
import os
import random
import re
import signal
import socket
import subprocess
import traceback
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvplug.testing import wait_until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = Path(os.environ["KVPLUG_TEST_MODELS"])

# For tests that compare only the bytes. An engine's scheduler and its workers all import this module.
if os.environ.get("KVPLUG_TEST_REUSE_CPU_MLA"):
    from kvplug_vllm import support

    support._has_reference_mla = lambda config: False


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    cached: int

    def distance(self, other):
        return max(abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=True))

    def equals(self, other):
        return self.tokens == other.tokens and self.distance(other) < 1e-3


def prompt(length, seed=0):
    return random.Random(seed).choices(range(10, 1024), k=length)


def transfer(extra=None, **more):
    policy = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
    return {"kv_connector": "KVPlugConnector", **policy, "kv_connector_extra_config": extra or {}, **more}


def arguments(model, **more):
    folder = MODELS / model
    dtype = json.loads((folder / "config.json").read_text())["dtype"]
    common = {"max_model_len": 4096, "max_num_seqs": 8, "enforce_eager": True, "kv_cache_memory_bytes": 1 << 27}
    return {"model": str(folder), "dtype": dtype, "skip_tokenizer_init": True, **common, **more}


class Pages:
    """Mixed into vLLM's workers."""

    def page_digests(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        layers = get_kv_transfer_group()._tensors.values()
        used = [page for layer in layers for page in layer if page.any()]
        return [hashlib.sha256(page.contiguous().numpy()).hexdigest() for page in used]


def generate(llm, prompts, tokens=8, params=None, **more):
    from vllm import SamplingParams

    extra = {"kv_transfer_params": params} if params else None
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, extra_args=extra)
    inputs = [each if isinstance(each, dict) else {"prompt_token_ids": each} for each in prompts]
    return [answer_of(output) for output in llm.generate(inputs, sampling, use_tqdm=False, **more)]


def answer_of(output):
    first = output.outputs[0]
    logprobs = [step[token].logprob for token, step in zip(first.token_ids, first.logprobs, strict=True)]
    return Answer(list(first.token_ids), logprobs, output.num_cached_tokens)


def _keep_async_scheduling():
    """A GPU's default, which vLLM turns off on a CPU."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keeping(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(keeping)


def _serve_calls(pipe, settings, in_process):
    os.setsid()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(not in_process))
    from vllm import LLM

    try:
        if settings.get("async_scheduling"):
            _keep_async_scheduling()
        llm = LLM(**settings)
        pipe.send((True, None))
        while call := pipe.recv():
            function, args, kwargs = call
            result = (
                getattr(llm, function)(*args, **kwargs) if isinstance(function, str) else function(llm, *args, **kwargs)
            )
            pipe.send((True, result))
        llm.llm_engine.engine_core.shutdown()
    except Exception:  # noqa: BLE001
        pipe.send((False, traceback.format_exc()))


class Offline:
    """A `vllm.LLM`. It starts in the background; the first call waits for it."""

    def __init__(self, settings, in_process=True):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        settings = {"worker_extension_cls": "vllm_process.Pages", **settings}
        self._process = context.Process(target=_serve_calls, args=(theirs, settings, in_process))
        self._process.start()
        theirs.close()
        self._ready = False

    def call(self, function, *args, **kwargs):
        """A method of the LLM by name, or a function that takes it first."""
        if not self._ready:
            self._ready = self._receive() is None
        self._pipe.send((function, args, kwargs))
        return self._receive()

    def ask(self, tokens, *args, **kwargs):
        return self.call(generate, [tokens], *args, **kwargs)[0]

    def forget(self):
        """Empty vLLM's own prefix cache."""
        assert self.call("reset_prefix_cache")

    def _receive(self):
        worked, result = self._pipe.recv()
        assert worked, result
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._pipe.send(None)
        self._process.join(30)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


class Served:
    """`vllm serve` with SmolLM2."""

    def __init__(self, log, *flags, model=SMOL, env=None, host="127.0.0.1", enter=()):
        """`enter` is the command that runs it on another host, whose address is `host`."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url, self.log = f"http://{host}:{port}", log
        common = (
            "--dtype float32 --max-model-len 4096 --enforce-eager --max-num-seqs 8 --kv-cache-memory-bytes 268435456"
        )
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*enter, "vllm", "serve", model, "--host", host, "--port", str(port), *common.split(), *flags],
                env={**os.environ, "VLLM_SERVER_DEV_MODE": "1", **(env or {})},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def http(self, path, body=None, headers=None):
        with self._open(path, body, headers) as reply:
            return reply.read().decode()

    def _open(self, path, body, headers=None):
        wait_until(self._is_up, 400)
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self._url + path, data, {"Content-Type": "application/json", **(headers or {})}
        )
        return urllib.request.urlopen(request, timeout=300)

    def ask(self, tokens, headers=None, **more):
        body = {"prompt": tokens, "max_tokens": 8, "temperature": 0, "logprobs": 0, "ignore_eos": True, **more}
        before = self.metric("kvplug_loaded_tokens")
        self.reply = json.loads(self.http("/v1/completions", {**body, "return_tokens_as_token_ids": True}, headers))
        found = self.reply["choices"][0]["logprobs"]
        return Answer(found["tokens"], found["token_logprobs"], self.metric("kvplug_loaded_tokens") - before)

    def stream(self, tokens, count):
        """The tokens of an answer, as they come."""
        body = {"prompt": tokens, "max_tokens": count, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        with self._open("/v1/completions", {**body, "stream": True}) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    yield from json.loads(line[6:])["choices"][0]["token_ids"]

    def forget(self):
        self.http("/reset_prefix_cache", {})

    def metric(self, name):
        return sum(map(float, re.findall(rf"(?m)^vllm:{name}_total\S* (\S+)", self.http("/metrics"))))

    def _is_up(self):
        assert self._process.poll() is None, self.log.read_text()[-6000:]
        with suppress(OSError), urllib.request.urlopen(f"{self._url}/health", timeout=60):
            return True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
