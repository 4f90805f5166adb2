"""A private server, which an engine of several processes starts for itself. `python -m` of this module runs it."""

import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from kvplug._native import reset_memory_policy
from kvplug.config import Config, choices_of, load_config
from kvplug.config.loading import merge_sources
from kvplug.config.schema import POOL_TIER, Entry, Settings
from kvplug.core.errors import ConfigError, KVPlugError, UnavailableError
from kvplug.core.keys import fingerprint
from kvplug.memory import free_memory
from kvplug.server.address import Address, user_folder
from kvplug.server.listening import AddressInUseError

_READY, _TAKEN = b"ready", b"taken"
# An engine's ranks all start at once and keep the machine busy, so the server may be slow to start.
_MIN_START_SECONDS = 20.0
_MIN_POOL_BYTES = 1024**3


def private_address(name: str, config: Config) -> Address:
    """Returns an address that is the same in every process of this user that gives the same name and config."""
    return Address(user_folder() / fingerprint([name, _plain(config)]).hex()[:24])


def default_pool_size(engine_kv_bytes: int) -> int:
    """Aims at twice the engine's own cache, since a pool is of use only for KV that the engine has lost."""
    return max(min(2 * engine_kv_bytes, free_memory() // 4), _MIN_POOL_BYTES)


def start_private_server(config: Config, address: Address, default_pool_bytes: int) -> None:
    """Starts a private server. Returns once a server has the address, even if another rank started that server."""
    with tempfile.TemporaryFile() as settings:
        # Not on the command line, which other users can read.
        settings.write(msgspec.json.encode(_plain(config)))
        settings.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(address), str(default_pool_bytes)],
            stdin=settings,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            # A Ctrl-C for the engine must not reach the server, which ends by itself after its clients.
            start_new_session=True,
        )
    threading.Thread(target=process.wait, name="kvplug private server", daemon=True).start()
    assert process.stdout
    with process.stdout:
        seconds = max(config.connect_seconds, _MIN_START_SECONDS)
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            if not selector.select(seconds):
                os.killpg(process.pid, signal.SIGKILL)
                raise UnavailableError(f"the private server did not start within {seconds:g} s; a plugin may hang")
        outcome = os.read(process.stdout.fileno(), 65536)
    if outcome not in (_READY, _TAKEN):
        raise ConfigError(outcome.decode(errors="replace") or "the private server ended before it was ready")


def _plain(config: Config) -> object:
    return msgspec.to_builtins(msgspec.structs.replace(config, given=()), enc_hook=str)


def _drop_numa_binding() -> None:
    """Drops the CPU and memory binding of the rank that started this server.

    Engines bind each rank to its GPU's NUMA node, and this server is for all ranks.
    """
    with suppress(OSError):
        # The kernel keeps only the CPUs that the container allows.
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    with suppress(RuntimeError):  # where that is forbidden, the rank had no policy either
        reset_memory_policy()


def _config_reloader(config: Config) -> Callable[[], Config]:
    """Returns a function that reads the config file again.

    The engine may have given settings beside the file, so the function takes only the keys that have changed in the
    file.
    """
    if (file := config.source) is None:
        return lambda: config
    at_the_start = config
    with suppress(ConfigError):
        at_the_start = merge_sources(file).config

    def load_again() -> Config:
        now = load_config(file)
        changed = [key for key in Settings.__struct_fields__ if getattr(now, key) != getattr(at_the_start, key)]
        taken = {key: getattr(now, key) for key in changed}
        if "tiers" in taken and (pool := _pool_entries(now)) == _pool_entries(at_the_start):  # its size may be inline
            taken["tiers"] = [*_pool_entries(config), *now.tiers[len(pool) :]]
        return msgspec.structs.replace(config, **taken)

    return load_again


def _pool_entries(config: Config) -> list[Entry]:
    return config.tiers[:1] if config.tiers and choices_of(config, "tiers")[0].name == POOL_TIER else []


def _main() -> None:
    # Engines kill all their descendants when they stop, and the server has writes to finish.
    if os.fork():
        os._exit(0)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until `serve` handles it
    _drop_numa_binding()

    from kvplug.server.serve import serve

    # Only the outcome goes to the process that started this one. What plugins print goes to the log.
    report = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)

    def tell(outcome: bytes) -> None:
        with suppress(BrokenPipeError), report:
            report.write(outcome)

    settings = msgspec.json.decode(sys.stdin.buffer.read())
    source = settings.pop("source")
    try:
        config = load_config(Config(**settings, source=source and Path(source)))
        address, pool_bytes = Address.parse(sys.argv[1]), int(sys.argv[2])
        again, ready = _config_reloader(config), partial(tell, _READY)
        serve(config, address, load_again=again, private=True, default_pool_bytes=pool_bytes, ready=ready)
    except AddressInUseError:
        tell(_TAKEN)
    except KVPlugError as error:
        tell(str(error).encode(errors="replace"))


if __name__ == "__main__":
    _main()
