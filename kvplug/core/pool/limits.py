"""Changes the limits of a pool that has chunks."""

import time

from kvplug.core.pool.ages import Ages
from kvplug.core.pool.pool import Pool
from kvplug.core.pool.shares import Shares


def change_limits(pool: Pool, max_age_seconds: float | None, tenant_share: float | None, retain_share: float) -> None:
    """Takes the pool's lock itself, and releases it between slices of chunks."""
    index = pool.index
    with pool.lock:
        pool.retain_share = retain_share
        needs_ages = bool(max_age_seconds and not index.ages)
        needs_shares = bool(tenant_share and not (index.shares and index.shares.share == tenant_share))
        index.ages = (index.ages or Ages(max_age_seconds)) if max_age_seconds else None
        if index.ages and max_age_seconds:
            index.ages.max_age_seconds = max_age_seconds
        if needs_shares or not tenant_share:
            index.shares = Shares(tenant_share, index.tier.capacity, index.origins) if tenant_share else None
        if needs_shares and index.shares:
            for location in index.pins:
                index.shares.count_pinned([location], index.tier.footprint_of(location))
    left = index.in_slices(b"")
    while needs_ages or needs_shares:
        with pool.lock:
            namespace, chunks = next(left, (None, {}))
            if namespace is None:
                return
            for digest, location in chunks.items():
                index.track(location, namespace + digest)
        time.sleep(0)  # so that a thread which waits for the lock gets it
