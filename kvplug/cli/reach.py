"""Clears or lists what a config without `server` refers to: its backing tiers, and the servers started from it."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from kvplug.assembly import choose_tiers
from kvplug.cli.connecting import Target, connected, servers_of
from kvplug.cli.tiers import clear_directly, list_directly
from kvplug.config import Config
from kvplug.core import calls
from kvplug.core.contents import Cleared, Listing, TierCleared
from kvplug.core.errors import KVPlugError, UnavailableError
from kvplug.core.status import Status
from kvplug.plugins import Plugins


class ConfigTargets:
    def __init__(self, config: Config, seconds: float) -> None:
        self.statuses: list[Status] = []
        """The status of each server that answered the latest call."""
        self._config, self._seconds = config, seconds

    def clear(self, call: calls.Clear) -> Cleared:
        """The servers come first, since they discard the stores that would refill the tiers."""
        results, errors, covered = self._ask_servers(call, lambda status: call)
        results += self._directly(call.tier, covered, errors, lambda tier: self._clear_tier(call, tier, results))
        pools, tiers = {status.tiers[0].name for status in self.statuses}, dict[str, TierCleared]()
        for tier in (tier for result in results for tier in result.tiers):
            tiers[tier.tier] = _merged(tiers.get(tier.tier), tier, tier.tier in pools, call.dry_run)
        unreached = [TierCleared(name, None, error=error) for name, error in errors.items()]
        return Cleared([*tiers.values(), *unreached], sorted({name for each in results for name in each.models}))

    def list_chunks(self, call: calls.ListChunks) -> Listing:
        """Each server lists only its pool, since they all have the same backing tiers."""

        def of_the_pool(status: Status) -> calls.Call | None:
            return replace(call, tier=status.tiers[0].name) if call.tier in (None, status.tiers[0].name) else None

        def list_tier(tier: str | None) -> list[Listing]:
            return [
                list_directly(self._config, replace(call, tier=tier, model=it)) for it in self._stored_names(call.model)
            ]

        results, errors, covered = self._ask_servers(call, of_the_pool)
        results += self._directly(call.tier, covered, errors, list_tier)
        errors |= {tier: error for result in results for tier, error in result.errors.items()}
        return Listing([count for result in results for count in result.counts], errors)

    def _ask_servers(
        self, call: calls.Clear | calls.ListChunks, call_for: Callable[[Status], calls.Call | None]
    ) -> tuple[list[Any], dict[str, str], set[str]]:
        """Returns the servers' answers, the error of each server that failed, and the tiers that the answers cover."""
        results, errors, covered = [], {}, set[str]()
        self.statuses.clear()
        for server in servers_of(self._config):
            try:
                if not server.is_listening:
                    raise UnavailableError("it is starting, or finishing its writes; try again in a few seconds")
                with connected(server.address, self._seconds) as connection:
                    self.statuses.append(status := connection.call(calls.GetStatus()))
                    names = {tier.name for tier in status.tiers}
                    if call.tier in (None, *names) and (own := call_for(status)):
                        results.append(connection.call(own))
                        covered |= {tier} if (tier := getattr(own, "tier", None)) else names
            except KVPlugError as error:
                errors[f"the server at {Target(server.address)}"] = str(error)
        return results, errors, covered

    def _directly(
        self, only: str | None, covered: set[str], errors: dict[str, str], run: Callable[[str | None], list[Any]]
    ) -> list[Any]:
        """Calls `run` for each tier that no server has covered. If there is no server, an unknown tier is an error."""
        if not covered and not errors:
            return run(only)
        names = [name for name in choose_tiers(self._config, Plugins())[1] if only in (None, name)]
        return [result for name in names if name not in covered for result in run(name)]

    def _clear_tier(self, call: calls.Clear, tier: str | None, by_servers: list[Cleared]) -> list[Cleared]:
        names = {*self._stored_names(call.model), *(name for result in by_servers for name in result.models)}
        return [clear_directly(self._config, replace(call, tier=tier, model=name)) for name in names]

    def _stored_names(self, model: str | None) -> set[str | None]:
        """The stored names to use for `model`, which may be a served name."""
        known = (each for status in self.statuses for each in status.models)
        return {model, *(each.name for each in known if model and each.served_name == model)}


def _merged(known: TierCleared | None, new: TierCleared, is_pool: bool, dry_run: bool) -> TierCleared:
    """Merges two results for one tier's name. Pools add up, but all servers see the same chunks in a backing tier."""
    if known is None:
        return new
    chunks, unlabelled = None, None
    if known.chunks is not None and new.chunks is not None:
        chunks = known.chunks + new.chunks if is_pool or not dry_run else max(known.chunks, new.chunks)
    if known.unlabelled_chunks is not None and new.unlabelled_chunks is not None:
        counts = known.unlabelled_chunks, new.unlabelled_chunks
        unlabelled = sum(counts) if is_pool else max(counts)
    return replace(new, chunks=chunks, unlabelled_chunks=unlabelled, error=known.error or new.error)
