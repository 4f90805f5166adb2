"""kvplug and LMCache behind one face: a real server, and one engine's client."""

import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import ExitStack, suppress
from json import dumps
from pathlib import Path

import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapter
from lmcache.v1.multiprocess.token_codec import pack_token_ids

import kvplug
from kvplug.connector import Scheduler
from kvplug.testing import ServerProcess, wait_until

BLOCK_TOKENS, CHUNK_TOKENS, POOL_BYTES = 16, 256, 2**30


class Side(ExitStack):
    """Blocks are `kv.source` for a store and `kv.target` for a retrieve."""

    def idle_bytes(self):
        """Beyond the pool."""
        fields = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{self.process.pid}/status").read_text()))
        resident = 1024 * int(fields["VmRSS"])
        return resident - POOL_BYTES * (resident > POOL_BYTES)

    def cached(self, prompt):
        hit = self.lookup(prompt)
        self.release(prompt)
        return hit


class KVPlug(Side):
    name = "kvplug"

    def __init__(self, threads=1, folder=None):
        super().__init__()
        disk = [{"type": "disk", "path": str(folder), "size": "20GiB", "codec": "none"}] if folder else []
        began = time.perf_counter()
        server = self.enter_context(ServerProcess({"tiers": [{"type": "cpu", "size": POOL_BYTES}, *disk]}))
        self._cache = self.enter_context(
            kvplug.Cache({**server.config, "copy": {"threads": threads}, "lookup_seconds": 60})
        )
        self._cache.status()
        self.process, self.ready_seconds = server.process, time.perf_counter() - began
        wait_until(lambda: self._cache.status().tiers[0].details["faulted_in_bytes"] == POOL_BYTES)

    def attach(self, kv):
        paged = kvplug.PagedKV([layer.transpose(0, 1) for layer in kv.layers], BLOCK_TOKENS)
        self._kv, self._model = kv, self._cache.register("llama", revision="", kv=paged)
        return self

    def store(self, prompt):
        assert self._model.store(self._model.keys(prompt), self._kv.source).result().tokens == len(prompt)

    def lookup(self, prompt):
        self._hit = self._model.lookup(self._model.keys(prompt))
        return self._hit.tokens

    def release(self, prompt):
        self._hit.release()

    def retrieve(self, prompt):
        with self._hit as hit:
            assert self._model.retrieve(hit, self._kv.target).result().tokens == len(prompt)

    def empty_pool(self):
        self._cache.clear(tier="cpu")


class KVPlugScheduler:
    """Looks up as an engine's scheduler does, through the connector. It shares the model of a `KVPlug`."""

    name = "kvplug"

    def __init__(self, side):
        self._model, self._scheduler, self.cached = side._model, Scheduler(side._model), side.cached

    def lookup(self, prompt):
        # An engine must compute a prompt's last token, so this prompt has one more than LMCache's.
        self._scheduler.begin("request", self._model.keys(prompt), len(prompt) + 1)
        self._scheduler.wait_for_lookup("request", 60)
        return self._scheduler.match("request", 0)

    def release(self, prompt):
        self._scheduler.finish("request")


class LMCache(Side):
    """Its multiprocess mode, through its own adapters for vLLM."""

    MODES = (("engine_driven", "the engine copies"), ("lmcache_driven", "the server copies"))

    def __init__(self, threads=1, folder=None, mode="engine_driven"):
        super().__init__()
        self.name, self._mode = f"LMCache ({dict(self.MODES)[mode]})", mode
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            port, http_port = one.getsockname()[1], other.getsockname()[1]
        self._url, self._http = f"tcp://127.0.0.1:{port}", f"http://127.0.0.1:{http_port}"
        flags = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http_port}"
        flags += f" --l1-size-gb {POOL_BYTES // 2**30} --eviction-policy LRU"
        if mode == "engine_driven":
            flags += f" --supported-transfer-mode auto --shm-name peer{port} --no-l1-use-lazy"
        disk = ["--l2-adapter", dumps({"type": "fs_native", "base_path": str(folder)})] if folder else []
        command = [Path(sys.executable).with_name("lmcache"), "server", *flags.split(), *disk]
        began, environment = time.perf_counter(), {**os.environ, "OMP_NUM_THREADS": str(threads)}
        self.process = self.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment))
        self.callback(lambda: [path.unlink() for path in Path("/dev/shm").glob(f"*peer{port}*")])
        self.callback(self.process.kill)
        wait_until(lambda: self._ask("/healthcheck"), 120)
        self.ready_seconds = time.perf_counter() - began

    def attach(self, kv):
        common = (zmq.Context.instance(), "llama", BLOCK_TOKENS, adapter.ParallelStrategy(False, 1, 0, 1, 1, 1))
        config = {"lmcache.mp.mp_transfer_mode": self._mode}
        self._kv, self._worker = kv, adapter.LMCacheMPWorkerAdapter(self._url, *common, extra_config=config)
        layers = {f"layer{number}": layer for number, layer in enumerate(kv.layers)}
        self._worker.register_kv_caches(layers, layout_hints={"kv_layout": "NHD"})
        self._scheduler = adapter.LMCacheMPSchedulerAdapter([self._url], *common, extra_config=config)
        self.callback(self._scheduler.shutdown)
        self.callback(self._worker.shutdown)
        return self

    def store(self, prompt):
        request, worker = uuid.uuid4().hex, self._worker
        worker.submit_store_request(request, self._operation(prompt, self._kv.source), worker.create_recorded_event())
        assert worker.store_futures.pop(request).result(timeout=120)
        worker.store_events.pop(request, None)
        self._scheduler.end_session(request)

    def lookup(self, prompt):
        self._request = uuid.uuid4().hex
        self._scheduler.maybe_submit_lookup_request(self._request, pack_token_ids(prompt))
        while (hit := self._scheduler.check_lookup_result(self._request)) is None:
            time.sleep(1e-4)
        self._scheduler.cleanup_lookup_result(self._request)
        self._hit = hit
        return hit

    def release(self, prompt):
        if self._hit:
            self._scheduler.free_lookup_locks(pack_token_ids(prompt), 0, self._hit, self._request)
        self._scheduler.end_session(self._request)

    def retrieve(self, prompt):
        request, worker = self._request, self._worker
        worker.submit_retrieve_request(
            request, self._operation(prompt, self._kv.target), worker.create_recorded_event()
        )
        assert worker.retrieve_futures.pop(request)[0].result(timeout=120)
        worker.retrieve_events.pop(request, None)
        self._scheduler.end_session(request)

    def empty_pool(self):
        time.sleep(0.3)  # it keeps what is locked, and releases are not acknowledged
        assert self._ask("/cache/clear", b"{}")

    def _operation(self, prompt, blocks):
        return adapter.LoadStoreOp(pack_token_ids(prompt), [blocks], 0, len(prompt))

    def _ask(self, path, body=None):
        assert self.process.poll() is None, "LMCache's server has exited"
        request = urllib.request.Request(self._http + path, body, {"Content-Type": "application/json"})
        with suppress(OSError), urllib.request.urlopen(request, timeout=20):
            return True
        time.sleep(0.02)  # so as not to slow its start
