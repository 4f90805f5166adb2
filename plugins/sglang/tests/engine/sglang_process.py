"""The real SGLang server, started with the flags that `kvplug launch-args` prints."""

import json
import os
import random
import shlex
import signal
import socket
import subprocess
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvplug.testing import wait_until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = Path(os.environ["KVPLUG_TEST_MODELS"])
# Another engine's tests may start SGLang too, and the variable then names that engine.
RELEASE = name if (name := os.environ["KVPLUG_TEST_ENGINE"]).startswith("sglang") else "sglang"
IS_OLD = RELEASE == "sglang-0.5.23"
WITHIN = Path(__file__).parents[4] / "engines/within"
ON_A_CPU = """
    --host 127.0.0.1 --admin-api-key test
    --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch
    --grammar-backend none --disable-overlap-schedule --skip-server-warmup --skip-tokenizer-init
    --max-total-tokens 4096 --context-length 2048 --max-running-requests 4 --hicache-io-backend direct
    --hicache-mem-layout page_first_direct --hicache-storage-prefetch-policy wait_complete
"""
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer test"}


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


def long_rope(limit):
    """Overrides for the tiny Llama's config."""
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32, "original_max_position_embeddings": limit}
    return json.dumps({"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}})


class SGLang:
    def __init__(self, config, model, *flags, env=None, without=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url, self._log = f"http://127.0.0.1:{port}", tempfile.TemporaryFile("w+")  # noqa: SIM115
        printed = subprocess.check_output(["kvplug", "launch-args", "sglang", "--config", config], text=True)
        command = [WITHIN, RELEASE, "python", "-m", "sglang.launch_server", "--model-path", model, "--port", str(port)]
        self._process = subprocess.Popen(
            [*command, *(flag for flag in shlex.split(printed) if flag != without), *ON_A_CPU.split(), *flags],
            env={**os.environ, **(env or {})},
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def http(self, path, body):
        wait_until(self._is_up, 400)
        request = urllib.request.Request(self._url + path, json.dumps(body).encode(), HEADERS)
        with urllib.request.urlopen(request, timeout=300) as reply:
            return reply.read().decode()

    def ask(self, tokens, outputs=8, **more):
        sampling = {"temperature": 0, "max_new_tokens": outputs, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, **more}
        found = json.loads(self.http("/generate", body))["meta_info"]
        logprobs, chosen, _ = zip(*found["output_token_logprobs"], strict=True)
        return Answer(chosen, logprobs, (found.get("cached_tokens_details") or {}).get("storage", 0))

    def forget(self):
        """Empty SGLang's own caches, once it has finished its writes."""
        self.http("/flush_cache?timeout=60", {})

    def exit_status(self):
        return self._process.wait(400)

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def _is_up(self):
        assert self._process.poll() is None
        with suppress(OSError), urllib.request.urlopen(f"{self._url}/model_info", timeout=60):
            return True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._log as log:
            log.seek(0)
            print(log.read()[-8000:])
