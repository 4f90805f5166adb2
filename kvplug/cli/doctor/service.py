"""Checks of the server and the tiers. They are safe beside a running server."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import msgspec

from kvplug.assembly import TIER_KEYS, choose_tiers, create_backing_tier
from kvplug.cli.connecting import Target, given_address, servers_of
from kvplug.cli.doctor import machine
from kvplug.cli.doctor.findings import CheckError, Finding, attempt
from kvplug.client.connections.connecting import connect
from kvplug.config import Choice, Config, choices_of
from kvplug.config.encryption_keys import read_keys
from kvplug.core import calls
from kvplug.core.backing.sealed import Outgoing, SealedTier
from kvplug.core.envelope import Header, Origin
from kvplug.core.errors import ConfigError, KVPlugError, ProtocolError, UnavailableError
from kvplug.core.faults import Faults
from kvplug.core.keys import DIGEST_BYTES, NAMESPACE_BYTES, portable
from kvplug.core.sizes import format_size
from kvplug.core.status import Status
from kvplug.plugins import Kind, Plugins, Side
from kvplug.server import protocol
from kvplug.server.summary import place_of_tier

_SAMPLE_BYTES = 16 * 1024
_CALLS_A_ROUND_TRIP = 7
_NO_SERVER = "there is no `server`, so each engine has a cache of its own; none was found running"
_TIER_REMEDY = "Check its path or address, permissions and free space, and that its store is running."
_KEY_REMEDY = (
    "Put the key in an environment variable, and name that variable in `encryption_key_env`. "
    "If the tier has chunks already, use the key that they were stored with."
)


def examine(config: Config, override: str | None) -> Iterator[Finding]:
    try:
        address = given_address(config, override)
    except ConfigError as error:
        yield Finding("socket", "failed", portable(str(error)), "Give the address as ipc:// and a short path.")
        targets = []
    else:
        targets = [Target(address)] if address else _running(config)
        if not targets:
            yield Finding("socket", "ok", _NO_SERVER)
    served: list[Status] = []
    for target in targets:
        found: list[Status] = []
        yield attempt("socket", partial(_server, config, target, found), "Restart the server, and read its log.")
        for tier in (tier for status in found for tier in status.tiers if not tier.healthy):
            detail = f"it is failing in the server at {target}"
            yield Finding(f"the server's tier {tier.name}", "failed", detail, "The server's log has the error.")
        served += found
    if served and not config.tiers:
        return  # a config without tiers is a client's, and has nothing more to check

    if config.plugins and not served:
        remedy = "Correct its options under `plugins`, or stop the process that has its port."
        yield attempt("observers", lambda: _observers(config), remedy)
    pool, backing = choose_tiers(config, Plugins())
    remedy = "Give the first tier a size that the machine and the container's memory limit allow."
    yield attempt("memory", lambda: _pool(pool, bool(served)), remedy)
    for name, choice in backing.items():
        seconds = _CALLS_A_ROUND_TRIP * config.backing.call_seconds
        finding = attempt(f"tier {name}", partial(_backing_tier, config, choice), _TIER_REMEDY, seconds)
        place = portable(place_of_tier(choice, Plugins()))
        yield msgspec.structs.replace(finding, detail=f"at {place}: {finding.detail}") if place else finding


def _running(config: Config) -> list[Target]:
    try:
        return [Target(server.address, server) for server in servers_of(config) if server.is_listening]
    except ConfigError:  # without a folder of this user's, no server can be found
        return []


def _server(config: Config, target: Target, served: list[Status]) -> str:
    try:
        connection = connect(target.address, 0, Faults())
    except ProtocolError as error:
        raise CheckError(str(error), "Upgrade the older of the two, and restart it.") from None
    except UnavailableError as error:
        remedy = "Start `kvplug serve` with this address, as this user or with a `server_group` that has this user."
        raise CheckError(str(error), remedy) from None
    with closing(connection):
        served.append(connection.call(calls.GetStatus()))
        Plugins().attach(Choice(connection.hello.tier, {}, place="the server's tier"), connection.descriptors).close()
    # An engine may have given its private server settings beside the file.
    is_private = target.found and target.found.is_private
    if not is_private and (differing := protocol.overruled(config, connection.hello)):
        detail = f"the server runs with other settings for {', '.join(differing)}"
        raise CheckError(
            detail, "Send it SIGHUP or restart it with this config, or take those out of a client's.", "warning"
        )
    pool, *backing = served[0].tiers
    tiers = ", ".join(tier.name for tier in backing) or "none"
    size = format_size(pool.capacity_bytes or 0)
    return f"the server at {target} answers, and its pool can be mapped; pool: {size}; backing tiers: {tiers}"


def _observers(config: Config) -> str:
    plugins = Plugins()
    try:
        plugins.activate(choices_of(config, "plugins"), Side.SERVICE)
    finally:
        plugins.close(Faults())
    return "they start"


def _pool(choice: Choice, is_taken: bool) -> str:
    idle = replace(choice, table={**choice.table, "prefault": False}) if choice.name == "cpu" else choice
    with closing(Plugins().create(Kind.TIER, idle)) as tier:
        return machine.memory(tier.capacity, is_taken)


def _backing_tier(config: Config, choice: Choice) -> str:
    try:
        read_keys(choice)
    except ConfigError as error:
        raise CheckError(str(error), _KEY_REMEDY) from None
    with ExitStack() as cleanup:
        create = partial(create_backing_tier, config, choice, Plugins(), Faults(), cleanup)
        try:
            sealed = create("for_commands")
        except ConfigError:  # it has never been started
            sealed = create("create")
        # Check the settings first, since a wrong setting may be why the round trip fails.
        remedies = dict(sealed.tier.check_settings())
        problems, remedy = "; ".join(remedies), " ".join(dict.fromkeys(remedies.values()))
        try:
            _round_trip(sealed)
        except KVPlugError as error:
            if problems:
                raise CheckError(f"{error}; {problems}", f"{remedy} {_TIER_REMEDY}") from None
            raise
        passed = f"a chunk was written, read, verified and deleted{_workers_way(choice, cleanup)}"
        if problems:
            raise CheckError(f"{passed}, but {problems}", remedy, "warning")
        return passed


def _round_trip(sealed: SealedTier) -> None:
    key, sample = secrets.token_bytes(NAMESPACE_BYTES + DIGEST_BYTES), os.urandom(_SAMPLE_BYTES)
    try:
        if not sealed.write({key: Outgoing([memoryview(sample)], "bfloat16", Origin(time.time()))}, set()).get(key):
            raise UnavailableError("it refuses to store a chunk")
        result = sealed.read([key], [[back := memoryview(bytearray(_SAMPLE_BYTES))]])[0]
        if not isinstance(result, Header) or back != sample or not sealed.contains([key])[0]:
            problem = result if isinstance(result, KVPlugError) else "it is not there"
            raise UnavailableError(f"a chunk did not come back: {problem}")
    except Exception:
        with Faults().contained("removing the sample"):
            sealed.tier.delete([key])
        raise
    sealed.tier.delete([key])


def _workers_way(choice: Choice, cleanup: ExitStack) -> str:
    if (plugins := Plugins()).provider(Kind.TIER, choice).in_worker is None:
        return ""
    tier = cleanup.enter_context(closing(plugins.create(Kind.TIER, replace(choice, reserved=TIER_KEYS), "in_worker")))
    tier.prepare("cuda:0" if machine.has_driver() else "cpu")
    while not tier.is_ready():
        time.sleep(0.05)
    return f"; workers would use {tier.describe()}"
