"""What must be true after every test."""

from kvplug.client.cache import Cache


def assert_idle(cache: Cache) -> None:
    """No hold, lease or transfer is left, so the whole pool can be evicted."""
    cache.flush()
    status = cache.status()
    left = {"holds": status.holds, "leases": status.leases, "held bytes": sum(t.held_bytes for t in status.tiers)}
    if any(left.values()):
        raise AssertionError(f"the cache is not idle: {left}")
