"""Descriptors that a forked child must not keep.

A child that outlived its parent would keep the pool's memory alive, and hide the parent's death from the server.
"""

import os
from contextlib import suppress

_descriptors: set[int] = set()


def close_in_children(descriptor: int) -> None:
    """Makes forked children close this descriptor. Call `forget` before closing it, since its number is then reused."""
    os.set_inheritable(descriptor, False)
    _descriptors.add(descriptor)


def forget(descriptor: int) -> None:
    _descriptors.discard(descriptor)


def _close_all() -> None:
    if not _descriptors:
        return
    # Objects in the child still have these numbers, and may close them. So each number is pointed at /dev/null, which
    # keeps it from being reused.
    with suppress(OSError):
        os.close(last := _descriptors.pop())  # which leaves room for /dev/null in a process at its limit
        null = os.open(os.devnull, os.O_RDONLY)
        for descriptor in {last, *_descriptors} - {null}:
            os.dup2(null, descriptor, inheritable=False)
        if null != last:
            os.close(null)
    _descriptors.clear()


os.register_at_fork(after_in_child=_close_all)
