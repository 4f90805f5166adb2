"""Keeps a server within its limit on open files. ZeroMQ aborts the process when it finds none free."""

import os
import resource

from kvplug.core.errors import ConfigError

# Descriptors kept free for ZeroMQ's threads and probes, and for the tiers' files.
_MIN_SPARE = 12
# The spare descriptors, plus those that a server opens before it can count them.
_MIN_LIMIT = 28


def raise_limit() -> None:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    if limit < _MIN_LIMIT:
        raise _too_low(limit)


def max_clients() -> int:
    """Returns how many clients the limit allows.

    Call it after the tiers have started, since they may open many files.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        free = limit - len(os.listdir("/proc/self/fd"))
    except FileNotFoundError:
        free = limit // 2
    except OSError:
        free = 0
    if free <= _MIN_SPARE:
        raise _too_low(limit)
    return min(limit // 4, free - _MIN_SPARE)


def _too_low(limit: int) -> ConfigError:
    return ConfigError(f"a limit of {limit} open files leaves the server none for clients; raise `ulimit -n`")
