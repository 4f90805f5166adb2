"""Tells a key that SCAN repeats from a new one."""

import hashlib


class Seen:
    """A set of keys in about 12 bytes a key, where a `set` takes ten times that."""

    def __init__(self) -> None:
        self._buckets: dict[int, bytearray] = {}

    def add(self, key: bytes) -> bool:
        """Adds a key, and returns whether it is new.

        With a million keys, fewer than one listing in 10**10 has an error.
        """
        digest = hashlib.blake2b(key, digest_size=10).digest()
        bucket = self._buckets.setdefault(int.from_bytes(digest[:2], "little") >> 2, bytearray())
        if is_new := digest[2:] not in bucket:
            bucket += digest[2:]
        return is_new
