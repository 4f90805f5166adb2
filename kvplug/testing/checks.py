"""What tests wait for, and what must be true after each."""

import time
from collections.abc import Callable
from typing import TypeVar

from kvplug.client.cache import Cache

T = TypeVar("T")


def wait_until(condition: Callable[[], T], seconds: float = 30) -> T:
    """Polls `condition`, and returns its first true value. Raises AssertionError after `seconds`, to end a hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {seconds} s")
        time.sleep(0.005)
    return value


def assert_idle(cache: Cache, seconds: float = 5) -> None:
    """Asserts that no hold, lease or transfer is left. Waits up to `seconds` for releases that are on their way."""

    def left() -> dict[str, int]:
        status = cache.status()
        return {"holds": status.holds, "leases": status.leases, "held bytes": status.tiers[0].held_bytes}

    cache.flush()
    try:
        wait_until(lambda: not any(left().values()), seconds)
    except AssertionError:
        raise AssertionError(f"the cache is not idle: {left()}") from None
