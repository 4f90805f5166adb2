"""The data path of a config with a tier that workers read themselves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing

from kvplug.assembly import WorkerTierChoice
from kvplug.client.paths import DataPath, Moved, PoolPath, Selection
from kvplug.client.worker_io.tier_access import StagedChunk, TierAccess
from kvplug.core.calls import Presence
from kvplug.core.faults import Faults
from kvplug.core.tiers import BackingLimits
from kvplug.plugins import Plugins


def with_worker_io(
    pool: PoolPath,
    choice: WorkerTierChoice | None,
    limits: BackingLimits,
    plugins: Plugins,
    faults: Faults,
    cleanup: ExitStack,
) -> DataPath:
    if choice is None:
        return pool
    tier = cleanup.enter_context(closing(TierAccess(choice, limits, plugins, faults, pool.connection)))
    return WorkerIOPath(pool, tier, writes=choice.is_first)


class WorkerIOPath(DataPath):
    """Loads take what the pool has, and read the rest from the tier.

    Stores go straight to the tier if it is the config's first, and otherwise to the pool.
    """

    def __init__(self, pool: PoolPath, tier: TierAccess, writes: bool) -> None:
        self._pool, self.tier, self.stores_through_pool = pool, tier, not writes

    def prepare(self, device: str) -> None:
        self.tier.prepare(device)
        if self.stores_through_pool:
            self._pool.prepare(device)

    def is_ready(self) -> bool:
        return self.tier.is_ready()

    def store(self, selection: Selection) -> Moved:
        if self.stores_through_pool:
            return self._pool.store(selection)
        # The tier is told of the whole prompt, so that it keeps the head longer than the tail.
        whole = _keys(selection, 0)
        used = [key for together in zip(*whole.values(), strict=True) for key in together]
        keys = {group: own[selection.first :] for group, own in whole.items()}
        kept = self.tier.store(selection, _chunks(selection, keys, selection.chunks), used)
        return Moved({group: [key in kept for key in own] for group, own in keys.items()})

    def load(self, selection: Selection, seconds: float, useful: Callable[[Presence], int]) -> Moved:
        if not selection.is_prompt:  # with no lookup before it, the service brings the chunks into the pool
            return self._pool.load(selection, seconds, useful)
        present = self._pool.load(selection, seconds, lambda _: selection.count).present
        return Moved(present, is_final=not any(_absent(selection, present).values()))

    def finish(self, selection: Selection, present: Presence) -> Presence:
        if selection.to_host:
            return self._pool.finish(selection, present)
        keys = _keys(selection, selection.first)
        arrived = self.tier.load(_chunks(selection, keys, _absent(selection, present)), selection.tenant)
        return {
            group: [flag or key in arrived for flag, key in zip(flags, keys[group], strict=True)]
            for group, flags in present.items()
        }


def _absent(selection: Selection, present: Presence) -> dict[str, list[int]]:
    return {group: [chunk for chunk in own if not present[group][chunk]] for group, own in selection.chunks.items()}


def _keys(selection: Selection, first: int) -> dict[str, list[bytes]]:
    digests = selection.prompt[first : selection.first + selection.count]
    namespaces = {group: selection.registration.namespace(group) for group in selection.chunks}
    return {group: [namespace + digest for digest in digests] for group, namespace in namespaces.items()}


def _chunks(
    selection: Selection, keys: Mapping[str, Sequence[bytes]], chunks: Mapping[str, Sequence[int]]
) -> list[StagedChunk]:
    """Lists the chunks to move, in the order of the prompt."""
    registration = selection.registration
    sizes = {group: registration.groups[group].chunk_bytes(registration.chunk_tokens) for group in chunks}
    places = sorted((chunk, group) for group, own in chunks.items() for chunk in own)
    return [StagedChunk(keys[group][chunk], sizes[group], selection.copy_of(group, [chunk])) for chunk, group in places]
