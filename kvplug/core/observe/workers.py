"""What the GPU workers have reported about page-locking the pool."""

import itertools

from msgspec.structs import replace

from kvplug.core.status import TierStatus, WorkerStatus


class Workers:
    """The caller holds the pool's lock."""

    def __init__(self) -> None:
        self._by_client: dict[int, WorkerStatus] = {}

    def report(self, client: int, worker: WorkerStatus) -> None:
        if known := self._by_client.get(client):
            number = known.number
        else:
            # Numbers are small and are reused, so that restarting an engine adds no new series to the metrics.
            taken = {other.number for other in self._by_client.values()}
            number = next(free for free in itertools.count() if free not in taken)
        self._by_client[client] = replace(worker, number=number)

    def forget(self, client: int) -> None:
        self._by_client.pop(client, None)

    def status(self) -> list[WorkerStatus]:
        return sorted(self._by_client.values(), key=lambda worker: worker.number)

    def with_pinned_bytes(self, pool: TierStatus) -> TierStatus:
        """A server pins nothing itself, so the pool's figure is that of the worker which has pinned the least."""
        if not self._by_client:
            return pool
        least = min(worker.pinned_bytes for worker in self._by_client.values())
        return replace(pool, details={**pool.details, "gpu_pinned_bytes": least})
