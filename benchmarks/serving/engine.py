"""One side at work: `vllm serve`, and the servers that its connector needs."""

import json
import os
import re
import shutil
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from .model import MAX_MODEL_TOKENS, MODEL
from .processes import Processes, SideError, accepts, free_port
from .results import Answer, Tokens
from .sides import HOST, Side

WITHIN = Path(__file__).parents[2] / "engines/within"
ON_GPU = bool(os.environ.get("KVPLUG_BENCH_GPU"))


class Engine:
    def __init__(self, side: type[Side], logs: Path, *, with_disk: bool) -> None:
        self.folder = logs / (f"{side.name}-disk" if with_disk else side.name)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.processes = Processes(self.folder)
        self._port = free_port()
        self.url = f"http://{HOST}:{self._port}"
        self._scratch = Path(tempfile.mkdtemp())  # a socket's path must be short
        self.disk = Path(tempfile.mkdtemp(prefix="kv-", dir=self.folder)) if with_disk else None
        self.side = side(self.processes, self._scratch, self.disk)

    def start(self) -> None:
        launch = self.side.start_servers()
        flags = f"--host {HOST} --port {self._port} --dtype float32 --enforce-eager --max-num-seqs 8"
        flags += f" --max-model-len {MAX_MODEL_TOKENS} --kv-cache-memory-bytes {self.side.own_cache_bytes}"
        # Without this, vLLM wants most of the memory to be free, even when the cache's size is given.
        flags += " --gpu-memory-utilization 0.05"
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_RPC_BASE_PATH": str(self._scratch), **launch.env}
        command = ["vllm", "serve", MODEL, *flags.split(), *launch.flags]
        if not ON_GPU:
            # The model then runs in the scheduler's process, as on one GPU. A separate worker would spin on a core.
            env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
            if self.side.release:
                command = [str(WITHIN), self.side.release, *command]
        self.processes.start("engine", command, env)
        self.processes.wait_until(lambda: accepts(self._port), "its engine listens", 600)

    def stop(self) -> None:
        self.processes.stop()
        for folder in filter(None, (self._scratch, self.disk)):
            shutil.rmtree(folder, ignore_errors=True)

    def version(self) -> str:
        return str(json.loads(self._http("/version"))["version"])

    def ask(self, prompt: str, tokens: int, extra_body: dict[str, Any] | None = None) -> Answer:
        """An untimed request. Unlike `vllm bench serve`, it keeps the log-probabilities."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        choice = json.loads(self._http("/v1/completions", {**body, **(extra_body or {})}))["choices"][0]
        return Answer(choice["text"], choice["logprobs"]["token_logprobs"])

    def tokens(self) -> Tokens:
        """Where the prompt tokens of all requests so far came from, by vLLM's own count."""
        pattern = r'(?m)^vllm:prompt_tokens_by_source_total\S*source="(\w+)"\S* (\S+)'
        counts = {source: round(float(count)) for source, count in re.findall(pattern, self._http("/metrics"))}
        return Tokens(counts["local_compute"], counts["local_cache_hit"], counts["external_kv_transfer"])

    def failed_loads(self) -> int:
        """vLLM counts the tokens of a failed load as loaded, so only its log shows them."""
        return self.processes.log("engine").count("Recovered from KV load failure")

    def empty_own_cache(self) -> None:
        """vLLM refuses while a connector still saves from its blocks."""
        self.processes.wait_until(
            lambda: json.loads(self._http("/reset_prefix_cache", {}))["success"], "vLLM empties its own cache", 30
        )

    def keep_on_disk_only(self) -> None:
        """Takes the connector's KV out of its pool, and out of the kernel's page cache."""
        if not self.disk:
            return
        before, files = None, self._files()
        while files != before:  # no connector says when it has written everything
            time.sleep(0.5)
            before, files = files, self._files()
        self.side.empty_pool()
        if not (files := self._files()):
            raise SideError("it wrote nothing to its disk")
        for path in files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _files(self) -> dict[Path, int]:
        assert self.disk
        while True:
            try:
                return {path: path.stat().st_size for path in self.disk.rglob("*") if path.is_file()}
            except FileNotFoundError:  # a temporary file has just got its real name
                continue

    def _http(self, path: str, body: dict[str, Any] | None = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=300) as reply:
            return str(reply.read().decode())
