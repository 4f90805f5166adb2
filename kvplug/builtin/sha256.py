"""The `sha256` hasher."""

import hashlib

import kvplug
from kvplug import _native


class Sha256:
    def __init__(self) -> None:
        self.chain = _native.sha256_chain if _native.has_sha256() else None
        self.chain_of_tokens = _native.sha256_chain_of_tokens if _native.has_sha256() else None

    def __call__(self, data: bytes) -> bytes:
        return hashlib.sha256(data).digest()


@kvplug.hookimpl
def kvplug_hashers() -> list[kvplug.Provider[kvplug.Hasher]]:
    return [kvplug.Provider("sha256", lambda _: Sha256())]
