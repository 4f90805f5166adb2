"""Callbacks of futures run on kvplug's own threads, which must never wait for themselves."""

import threading

from kvplug.core.errors import InputError

# The threads that resolve futures.
_ANSWERING = {"kvplug link", "kvplug tiers", "kvplug store", "kvplug retrieve"}


def refuse_in_callback() -> None:
    if threading.current_thread().name in _ANSWERING:
        raise InputError("a future's callback cannot wait for the cache: it runs on a thread that would have to answer")
