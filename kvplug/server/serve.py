"""A server's life: its start, its serving, and the drain before it exits."""

import logging
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from kvplug.assembly import create_hasher, create_service, worker_tier_choice
from kvplug.config import Config, choices_of
from kvplug.core import calls
from kvplug.core.events import Started, Stopping
from kvplug.core.faults import Faults
from kvplug.core.service import Service
from kvplug.plugins import Plugins, Side
from kvplug.reloading import Reloader
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.server.descriptors import raise_limit
from kvplug.server.hangups import Hangups
from kvplug.server.heap import keep_collections_short_and_rare, use_one_malloc_arena
from kvplug.server.listening import Listening
from kvplug.server.logs import ServerLog
from kvplug.server.loop import Loop
from kvplug.server.running import Record
from kvplug.server.summary import describe_tiers, log_start
from kvplug.server.watcher import FileWatcher

log = logging.getLogger("kvplug")

_FIRST_CLIENT_SECONDS = 30.0
_ADDRESS_SECONDS = 2.0
# The share of `drain_seconds` that clients get to finish their copies.
_COPIES_SHARE = 0.2
_EXIT_SECONDS = 1.0
# The longest that a busy tier's thread keeps the GIL from the loop. Python's default is 5 ms.
_SWITCH_SECONDS = 0.001


def serve(
    config: Config,
    address: Address,
    *,
    load_again: Callable[[], Config],
    private: bool = False,
    default_pool_bytes: int | None = None,
    ready: Callable[[], None] = lambda: None,
) -> None:
    """Runs a server until SIGTERM or SIGINT. The process must exit when this returns.

    A private server also ends when its last client has gone. At each SIGHUP the server calls `load_again`, and applies
    those changes to the config that need no restart.
    """
    signal.signal(signal.SIGHUP, (hangups := Hangups()).note)
    server_log = ServerLog(config, "kvplug private server" if private else "kvplug")
    raise_limit()
    use_one_malloc_arena()
    with ExitStack() as cleanup:
        group, patience = (None, 0) if private else (config.server_group, _ADDRESS_SECONDS)
        listening = cleanup.enter_context(closing(Listening(address, group, patience)))
        record = cleanup.enter_context(closing(Record(address, config, private)))
        faults, plugins = Faults(), Plugins()
        cleanup.callback(plugins.close, faults)
        plugins.activate(choices_of(config, "plugins"), Side.SERVICE)
        create_hasher(config, plugins)  # so that a wrong name stops the server, and not each client
        # With no `drain_seconds`: the drain below waits for the writes, so closing the service need not.
        service = create_service(config, plugins, faults, cleanup, default_pool_bytes=default_pool_bytes)
        reloader = Reloader(config, plugins, service, cleanup)
        own_id = f"{secrets.token_hex(8)}@{address.place()}"
        loop = Loop(listening, service, _hello(config, plugins, service, own_id), cleanup)
        watcher = cleanup.enter_context(closing(FileWatcher(address, listening, record, loop, faults)))
        signals: list[int] = []

        def ask_to_stop(number: int, _: object) -> None:
            signals.append(number)
            loop.wake()

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, ask_to_stop)
        sys.setswitchinterval(_SWITCH_SECONDS)
        keep_collections_short_and_rare()
        give_up = time.monotonic() + _FIRST_CLIENT_SECONDS

        def must_stop() -> bool:
            dispatcher = loop.dispatcher
            is_idle = not dispatcher.clients and (dispatcher.has_had_a_cache or time.monotonic() > give_up)
            return bool(signals) or (private and is_idle)

        def use_reloaded(new: Config) -> str:
            server_log.configure(new)
            loop.hello = _hello(new, plugins, service, own_id)
            return describe_tiers(new, plugins)

        log_start(config, plugins, service, address)
        ready()
        service.events.emit(Started(loop.status))
        with closing(hangups):
            hangups.start(load_again, reloader, use_reloaded, faults)
            while not must_stop():
                watcher.restore()
                loop.run_until(lambda: must_stop() or watcher.is_due)
        log.info("finishing writes, for at most %g s", reloader.config.drain_seconds)
        _drain(loop, listening, service, reloader.config.drain_seconds)
    # Python's exit would restore SIGHUP's default action, which kills the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # A tier's library may have left a stuck thread, for which Python's exit would wait for ever.
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


def _hello(config: Config, plugins: Plugins, service: Service, own_id: str) -> protocol.Hello:
    return protocol.Hello(
        protocol.PROTOCOL_VERSION,
        tier=service.pool_name,
        settings={key: getattr(config, key) for key in ("hasher", "hold_seconds", "chunk_tokens", "lookup_seconds")},
        fingerprints=protocol.fingerprints(config),
        worker_tier=worker_tier_choice(config, plugins),
        pool_bytes=service.pool_tier.capacity,
        id=own_id,
    )


def _drain(loop: Loop, listening: Listening, service: Service, seconds: float) -> None:
    began, flushed = time.monotonic(), list[object]()
    loop.stop_accepting()
    service.events.emit(Stopping())
    listening.hand_over()
    loop.run_until(lambda: not service.has_open_stores or time.monotonic() >= began + _COPIES_SHARE * seconds)
    service.start(calls.Flush(), flushed.append)
    loop.run_until(lambda: bool(flushed) or time.monotonic() >= began + seconds)
