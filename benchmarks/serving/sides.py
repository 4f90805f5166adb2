"""The sides that are compared, each with its settings and the servers that it needs."""

import json
import os
import re
import sys
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import kvplug

from .model import CHUNK_TOKENS, OWN_CACHE_BYTES, POOL_BYTES
from .processes import Processes, SideError, accepts, free_port

HOST = "127.0.0.1"


@dataclass
class Launch:
    """What a side adds to `vllm serve`."""

    flags: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


def _connector(name: str, settings: dict[str, Any]) -> list[str]:
    common = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
    config = {"kv_connector": name, **common, "kv_connector_extra_config": settings}
    return ["--kv-transfer-config", json.dumps(config)]


def _program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


class Side:
    """vLLM with no connector. The other sides differ from it only in what they override."""

    name = "none"
    label = "No connector"
    own_cache_bytes = OWN_CACHE_BYTES
    has_connector = False
    is_rival = False
    # A folder of engines/, if the side cannot use the release that the others use.
    release: str | None = None

    def __init__(self, processes: Processes, scratch: Path, disk: Path | None) -> None:
        """`scratch` is for sockets and config files. With `disk`, a connector also keeps its KV in that folder."""
        self._processes, self._scratch, self._disk = processes, scratch, disk

    def start_servers(self) -> Launch:
        return Launch()

    def empty_pool(self) -> None:
        """Afterwards the connector has its KV on disk alone."""


class Limit(Side):
    """No connector can beat this side, which never copies. On a GPU its memory would be the GPU's."""

    name = "limit"
    label = "vLLM's own cache, unlimited"
    own_cache_bytes = OWN_CACHE_BYTES + POOL_BYTES


class KVPlug(Side):
    """With its scheduler class, which loads a hit layer by layer while the model runs."""

    name = label = "kvplug"
    has_connector = True
    scheduler_flags: tuple[str, ...] = ("--scheduler-cls", "kvplug_vllm.Scheduler")

    def start_servers(self) -> Launch:
        address = f"ipc://{self._scratch}/cache.sock"
        self._client = {"server": address, "chunk_tokens": CHUNK_TOKENS}
        tiers: list[dict[str, Any]] = [{"type": "cpu", "size": POOL_BYTES}]
        if self._disk:
            tiers.append({"type": "disk", "path": str(self._disk), "size": "8GiB", "codec": "none"})
        config = self._scratch / "kvplug.json"
        config.write_text(json.dumps({**self._client, "tiers": tiers}))
        self._processes.start("server", [_program("kvplug"), "serve", "--config", str(config)])
        self._processes.wait_until((self._scratch / "cache.sock").exists, "its server listens")
        return Launch([*_connector("KVPlugConnector", self._client), *self.scheduler_flags])

    def empty_pool(self) -> None:
        with kvplug.Cache(self._client) as cache:
            cache.clear(tier="cpu")


class KVPlugFlagOnly(KVPlug):
    """With `--kv-transfer-config` alone, so a request waits until its whole hit is loaded."""

    name = "kvplug-flag-only"
    label = "kvplug, no scheduler class"
    scheduler_flags = ()


class KVPlugSegments(KVPlug):
    """Reuses documents in any order. That is approximate, and needs a newer vLLM than LMCache runs on."""

    name = "segments"
    label = "kvplug with segments"
    release = "vllm"


class LMCache(Side):
    """Its multi-process mode, in which the engine copies to and from a pool in shared memory."""

    name = "lmcache"
    label = "LMCache"
    has_connector = is_rival = True
    transfer_mode = "engine_driven"

    def start_servers(self) -> Launch:
        port, self._http_port = free_port(), free_port()
        env = {
            "PYTHONPATH": os.environ["KVPLUG_BENCH_LMCACHE"],
            "HOME": str(self._scratch),
            "LMCACHE_TRACK_USAGE": "false",
            "LMCACHE_LOG_LEVEL": "WARNING",
        }
        flags = f"--host {HOST} --port {port} --http-host {HOST} --http-port {self._http_port}"
        flags += f" --chunk-size {CHUNK_TOKENS} --l1-size-gb {POOL_BYTES / 2**30} --no-l1-use-lazy"
        flags += " --eviction-policy LRU --max-workers 2 --disable-observability --supported-transfer-mode auto"
        if self.transfer_mode == "engine_driven":
            flags += f" --shm-name bench{port}"
        command = [sys.executable, "-m", "lmcache.cli.main", "server", *flags.split()]
        if self._disk:
            command += ["--l2-adapter", json.dumps({"type": "fs_native", "base_path": str(self._disk)})]
        self._processes.start("server", command, {**env, "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))})
        self._processes.wait_until(lambda: accepts(self._http_port), "its server listens", 300)
        settings = {
            "host": f"tcp://{HOST}",
            "port": port,
            "mp_transfer_mode": self.transfer_mode,
            "eager_prefetch": True,
        }
        del env["HOME"]  # the engine finds the model there
        return Launch(_connector("LMCacheMPConnector", {f"lmcache.mp.{k}": v for k, v in settings.items()}), env)

    def empty_pool(self) -> None:
        url = f"http://{HOST}:{self._http_port}/cache/clear"
        request = urllib.request.Request(url, b"{}", {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=60).close()


class LMCacheServerCopies(LMCache):
    """LMCache's default on a GPU."""

    name = "lmcache-server-copies"
    label = "LMCache, its server copies"
    transfer_mode = "lmcache_driven"


class Mooncake(Side):
    """vLLM's MooncakeStoreConnector. The pool lies in the engine's process, so a load is a plain memcpy."""

    name = "mooncake"
    label = "Mooncake Store"
    has_connector = is_rival = True

    def start_servers(self) -> Launch:
        port, self._metrics_port = free_port(), free_port()
        flags = f"--rpc_address={HOST} --rpc_port={port} --metrics_host={HOST} --metrics_port={self._metrics_port}"
        if self._disk:
            # Mooncake has no command that empties its pool, so it evicts whatever has reached the disk.
            flags += " --enable_offload --eviction_high_watermark_ratio=0 --eviction_ratio=1 --default_kv_lease_ttl=5s"
        self._processes.start("master", [_program("mooncake_master"), *flags.split()])
        self._processes.wait_until(lambda: accepts(port), "its master listens")
        store = {
            "master_server_address": f"{HOST}:{port}",
            "metadata_server": "P2PHANDSHAKE",
            "protocol": "tcp",
            "global_segment_size": POOL_BYTES,
            "local_buffer_size": "64MB",
        }
        if self._disk:
            self._start_disk_owner(port)
            store |= {"mode": "standalone-store", "global_segment_size": 0, "enable_offload": True}
        config = self._scratch / "mooncake.json"
        config.write_text(json.dumps(store))
        env = {"MOONCAKE_CONFIG_PATH": str(config), "MC_STORE_MEMCPY": "1"}
        return Launch(_connector("MooncakeStoreConnector", {}), env)

    def empty_pool(self) -> None:
        self._processes.wait_until(lambda: self._pool_bytes_used() == 0, "its pool is empty")

    def _start_disk_owner(self, master_port: int) -> None:
        """vLLM can use a disk only through a process of Mooncake's, which then owns the pool too."""
        port = free_port()
        flags = f"--host={HOST} --port={port} --master_server_address={HOST}:{master_port} --threads=4"
        flags += f" --metadata_server=P2PHANDSHAKE --global_segment_size={POOL_BYTES} --enable_offload"
        settings = {
            "FILE_STORAGE_PATH": str(self._disk),
            "HEARTBEAT_INTERVAL_SECONDS": "1",
            "BUCKET_KEYS_LIMIT": "1",  # a file is written only when it is full
        }
        env = {f"MOONCAKE_OFFLOAD_{name}": value for name, value in settings.items()}
        self._processes.start("disk owner", [_program("mooncake_client"), *flags.split()], env)
        self._processes.wait_until(lambda: accepts(port), "its disk owner listens")

    def _pool_bytes_used(self) -> float:
        with urllib.request.urlopen(f"http://{HOST}:{self._metrics_port}/metrics", timeout=60) as reply:
            found = re.search(r"(?m)^master_allocated_bytes (\S+)", reply.read().decode())
        if not found:
            raise SideError("its master does not say how full the pool is")
        return float(found[1])


class Offloading(Side):
    """vLLM's OffloadingConnector, which needs a GPU. This side has never run on one."""

    name = "offloading"
    label = "vLLM's own offloading"
    has_connector = is_rival = True

    def start_servers(self) -> Launch:
        if self._disk:
            raise SideError("this benchmark has no settings for its disk tier")
        return Launch(["--kv-offloading-size", str(POOL_BYTES / 2**30)])


SIDES: dict[str, type[Side]] = {
    side.name: side
    for side in (
        Side,
        Limit,
        KVPlug,
        KVPlugFlagOnly,
        KVPlugSegments,
        LMCache,
        LMCacheServerCopies,
        Mooncake,
        Offloading,
    )
}
