"""The server and its stores: a small disk, a real Valkey and a real Mooncake Store."""

import json
import multiprocessing
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import stores
from mooncake_store import MooncakeStore
from shape import CHUNK_BYTES, STORED_CHUNK_BYTES

from kvplug.testing import ServerProcess

# Valkey keeps a chunk as two strings, and rounds each up.
VALKEY_CHUNK_BYTES, VALKEY_OWN_BYTES = 11 * 1024, 2 * 2**20


class Server(ServerProcess):
    def __init__(self, config, log):
        self.log, self._pool_chunks = log, config["tiers"][0]["size"] // CHUNK_BYTES
        super().__init__(config)

    def start(self):
        self._pipe, theirs = multiprocessing.Pipe()
        program = [sys.executable, Path(__file__).with_name("measured_server.py"), str(theirs.fileno())]
        with theirs, self.log.open("a") as log:
            command = [*program, str(self._pool_chunks), "serve", "--config", self.config_file]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, pass_fds=[theirs.fileno()])

    def measure(self):
        self._pipe.send(None)
        assert self._pipe.poll(60), "the server hangs"
        return self._pipe.recv()

    def settings(self):
        return json.loads(self.config_file.read_text())

    def reload(self, settings):
        """Returns a function that says whether the server took the settings, or None while it has not answered."""
        self.config_file.write_text(json.dumps(settings))
        start = self.log.stat().st_size
        self.process.send_signal(signal.SIGHUP)

        def outcome():
            with self.log.open("rb") as log:
                log.seek(start)
                answer = re.search(rb"(reloaded the config)|the config was not reloaded", log.read())
            return answer and bool(answer[1])

        return outcome


class Deployment:
    def __init__(self, shape, log, cleanup):
        self.disk = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.sizes = {tier: shape.chunks_in(tier) * STORED_CHUNK_BYTES for tier in ("disk", "gds", "mooncake")}
        disk_bytes = 2 * (self.sizes["disk"] + self.sizes["gds"])
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={disk_bytes}", "none", self.disk], check=True)
        cleanup.callback(subprocess.run, ["umount", "--lazy", self.disk])
        valkey_bytes = shape.chunks_in("valkey") * VALKEY_CHUNK_BYTES + VALKEY_OWN_BYTES
        self.valkey = stores.Valkey("--maxmemory", valkey_bytes, "--maxmemory-policy", "allkeys-lru")
        cleanup.enter_context(closing(self.valkey))
        # The master keeps a node that is stopped. It evicts nothing that has a lease, so those must be short.
        flags = "--client_ttl=600", f"--default_kv_lease_ttl={int(1000 * shape.store_timeout_seconds)}"
        self.mooncake = cleanup.enter_context(MooncakeStore(*flags, size=str(self.sizes["mooncake"] * 5 // 4)))
        os.environ["SOAK_KEY"] = secrets.token_hex(32)
        if "resident_bytes" not in shape.max_growth:
            # glibc counts what its threads' caches keep as in use, and those of 90 threads take minutes to fill.
            os.environ["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"
        self.server = cleanup.enter_context(Server(self._settings(shape), log))

    def count_evictions(self, status):
        """By tier, since its store last started."""
        valkey = re.search(r"evicted_keys:(\d+)", self.valkey.run("info", "stats"))
        mooncake = re.search(r"(?m)^master_evicted_key_count (\d+)", self.mooncake.master._get("/metrics"))
        own = {tier.name: tier.evicted_chunks for tier in status.tiers}
        return own | {"valkey": int(valkey[1]), "mooncake": int(mooncake[1])}

    def count_chunks(self, status):
        mooncake = re.search(r"(?m)^master_key_count (\d+)", self.mooncake.master._get("/metrics"))
        own = {tier.name: tier.chunks or 0 for tier in status.tiers}
        return own | {"valkey": int(self.valkey.run("dbsize")) // 2, "mooncake": int(mooncake[1])}

    def bytes_on_disk(self, tier):
        usage = subprocess.run(["du", "-s", "--block-size=1", self.disk / tier], capture_output=True, text=True)
        return int(usage.stdout.split()[0])

    def _settings(self, shape):
        encrypted = {"encryption_key_env": "SOAK_KEY"}
        remote = {"timeout_seconds": shape.store_timeout_seconds, **encrypted}
        return {
            "tiers": [
                {"type": "cpu", "size": shape.chunks_in("cpu") * CHUNK_BYTES},
                {"type": "disk", "path": f"{self.disk}/disk", "size": self.sizes["disk"], "min_free": 0, **encrypted},
                {"type": "gds", "path": f"{self.disk}/gds", "size": self.sizes["gds"]},
                self.valkey.config(**remote),
                self.mooncake.config(**remote),
            ],
            "eviction": "reuse",
            "chunk_tokens": shape.chunk_tokens,
            "max_age_seconds": shape.max_age_seconds,
            "tenant_share": 0.7,
            "plugins": [{"type": "metrics", "port": stores.free_port()}],
            "backing": {"call_seconds": 1.5 * shape.store_timeout_seconds},
            "lookup_seconds": min(shape.store_timeout_seconds, 3),
            "hold_seconds": 7200,  # so that a hold which leaks stays to be seen
        }
