"""What tests wait for, and what must be true after each."""

import time
from collections.abc import Callable
from typing import TypeVar

from kvplug.client.cache import Cache

T = TypeVar("T")


def wait_until(condition: Callable[[], T], seconds: float = 30) -> T:
    """The first true value of `condition`. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {seconds} s")
        time.sleep(0.005)
    return value


def assert_idle(cache: Cache, seconds: float = 5) -> None:
    """No hold, lease or transfer is left, so the whole pool can be evicted. Releases get `seconds` to arrive."""

    def left() -> dict[str, int]:
        status = cache.status()
        return {"holds": status.holds, "leases": status.leases, "held bytes": status.tiers[0].held_bytes}

    cache.flush()
    try:
        wait_until(lambda: not any(left().values()), seconds)
    except AssertionError:
        raise AssertionError(f"the cache is not idle: {left()}") from None
