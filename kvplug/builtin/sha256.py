"""The `sha256` hasher."""

import hashlib

import kvplug


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@kvplug.hookimpl
def kvplug_hashers() -> list[kvplug.Provider[kvplug.Hasher]]:
    return [kvplug.Provider("sha256", lambda _: _digest)]
