"""`kvplug clear`."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated

import msgspec
import typer

from kvplug.cli import tenants
from kvplug.cli.connecting import (
    AddressText,
    Wait,
    connected,
    find_one_server,
    given_address,
    has_only_tiers,
    reporting,
)
from kvplug.cli.options import AsJson, ConfigFile, ModelName, TierName, print_json
from kvplug.cli.reach import ConfigTargets
from kvplug.config import load_config
from kvplug.core import calls
from kvplug.core.contents import Cleared, ClearError, TierCleared
from kvplug.core.errors import ConfigError, InputError, suggestion
from kvplug.core.keys import portable
from kvplug.core.status import Status

_UNLABELLED_REMAIN = (
    "Chunks without a tenant's label may remain ({where}), and some may be this tenant's: the first release and SGLang "
    "store no label. `kvplug clear --unlabelled` removes them, together with the chunks of requests that had no salt."
)
_ENGINES_REMAIN = "Engines' own caches and other hosts' servers were not touched; see docs/tenants.md."


def clear(
    config: ConfigFile = None,
    address: AddressText = None,
    model: ModelName = None,
    tier: TierName = None,
    salt: tenants.Salt = None,
    label: tenants.Label = None,
    unlabelled: tenants.Unlabelled = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would be removed.")] = False,
    confirm: Annotated[bool, typer.Option("--confirm", help="Show what would be removed, and ask first.")] = False,
    wait: Wait = 1,
    as_json: AsJson = False,
) -> None:
    """Remove cached KV from a server, or from the tiers of a config without one: all, or a model's, tenant's or tier's.

    Exits with 1 if a tier does not confirm it.
    """
    statuses: list[Status] = []
    run: Callable[[calls.Clear], Cleared]
    with reporting(as_json), ExitStack() as cleanup:
        if confirm and salt == "-" and not sys.stdin.isatty():
            raise InputError("--confirm cannot ask while the salt comes from standard input; look with --dry-run first")
        tenant, settings = tenants.chosen_tenant(salt, label, unlabelled), load_config(config)
        call = calls.Clear(model and portable(model), tier and portable(tier), tenant, dry_run)
        if has_only_tiers(settings, address):
            run, statuses = (reach := ConfigTargets(settings, wait)).clear, reach.statuses
        else:
            server = find_one_server(settings, address, wait)
            is_guessed = given_address(settings, address) is None
            if is_guessed and model is None and tenant is None and not (dry_run or confirm):
                # A script whose variable for the config is unset must not empty a shared store.
                raise ConfigError(
                    f"no server address: give --address, or a config with `server`. To clear the server at {server}, "
                    "which is running, you can also give --confirm"
                )
            if is_guessed:
                typer.echo(f"Using the server at {server}.", err=True)
            run = (connection := cleanup.enter_context(connected(server, wait))).call
            statuses.append(connection.call(calls.GetStatus()))
        if confirm and not dry_run:
            preview = msgspec.structs.replace(call, dry_run=True)
            typer.echo(_report(preview, run(preview), statuses), err=True)
            typer.confirm("Remove them?", abort=True, err=True)
        result = run(call)

    models = [known for status in statuses for known in status.models]
    names = {name for known in models for name in (known.name, known.served_name) if name}
    if model is not None and names and model not in names and not (result.chunks or result.models):
        logging.getLogger("kvplug").warning("no model named %r is registered; %s", model, suggestion(model, names))
    if as_json:
        print_json(_as_dict(call, result, statuses))
    else:
        print(_report(call, result, statuses))
    result.check()


def _pool_chunks(result: Cleared, statuses: list[Status]) -> int:
    return sum(tier.chunks or 0 for tier in result.tiers if tier.tier in {status.tiers[0].name for status in statuses})


def _as_dict(call: calls.Clear, result: Cleared, statuses: list[Status]) -> dict[str, object]:
    failure = {}
    try:
        result.check()
    except ClearError as error:
        failure = {"ok": False, "error": portable(str(error))}
    return {
        "ok": True,
        "model": call.model,
        "served_models": result.models,
        "tier": call.tier,
        "pool_chunks_removed": 0 if call.dry_run else _pool_chunks(result, statuses),
        "tenant": call.tenant,
        "dry_run": call.dry_run,
        "reached_pool": bool(statuses),
        "tiers": result.tiers,
        "unlabelled_may_remain": result.unlabelled_may_remain,
        **failure,
    }


def _report(call: calls.Clear, result: Cleared, statuses: list[Status]) -> str:
    what = "all models" if call.model is None else f"model {call.model!r}"
    if result.models:
        what += f" (stored as {', '.join(map(repr, result.models))})"
    if call.tenant is not None:
        what = f"the chunks of tenant {call.tenant} in {what}" if call.tenant else f"the unlabelled chunks of {what}"
    where = f"tier {call.tier!r}" if call.tier else "all tiers"
    pool = "the pool of a running engine was not reached"
    if statuses:
        pool = f"removed {_pool_chunks(result, statuses):,} chunks from the pool"
        pool += f"s of {len(statuses)} servers" if len(statuses) > 1 else ""
    found_nothing = all(tier.chunks == 0 for tier in result.tiers)
    if call.dry_run:
        headline = f"This would clear {what} from {where}."
    elif any(tier.error for tier in result.tiers):
        headline = f"Could not clear {what} from {where}; {pool}."
    elif call.tenant and found_nothing:  # a mistyped salt must not look like an erasure
        headline = f"Looked for {what} in {where}. If you expected some, check the salt."
    else:
        headline = f"Cleared {what} from {where}; {pool}."
    lines = [headline, *(f"  {tier.tier}: {_outcome(tier, call.dry_run)}" for tier in result.tiers)]
    if found_nothing:
        lines.insert(0, "Nothing matched, so nothing was removed. `kvplug ls` shows what there is.")
        if call.model is not None and not result.models:
            lines.insert(1, "A server knows a served name only once an engine has used it since the server's start.")
    if result.unlabelled_may_remain:
        left = [(tier.tier, tier.unlabelled_chunks) for tier in result.tiers if tier.unlabelled_chunks != 0]
        counts = (f"an unknown number in {name}" if count is None else f"{count:,} in {name}" for name, count in left)
        lines.append(_UNLABELLED_REMAIN.format(where=", ".join(counts)))
    if call.tenant and not call.dry_run:
        lines.append(_ENGINES_REMAIN)
    return "\n".join(lines)


def _outcome(tier: TierCleared, dry_run: bool) -> str:
    if tier.error:
        return f"NOT CONFIRMED: {tier.error}"
    if tier.chunks is None:
        return "it cannot count its chunks" if dry_run else "cleared; it does not count what it removes"
    return f"{tier.chunks:,} chunks" if dry_run else f"removed {tier.chunks:,} chunks"
