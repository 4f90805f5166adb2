"""The backing-tier contract, over one Mooncake object for each value."""

import logging
import re
import time
from collections.abc import Iterator, Sequence

import kvplug
from kvplug_storage_mooncake import codes
from kvplug_storage_mooncake.channel import Pool, address_of
from kvplug_storage_mooncake.client import Client
from kvplug_storage_mooncake.listing import list_keys
from kvplug_storage_mooncake.options import Options, check
from kvplug_storage_mooncake.removals import Removals

log = logging.getLogger("kvplug")

_ABSENT = codes.NOT_FOUND, codes.BEING_WRITTEN
# Over TCP each piece is a request of its own, which costs about as much as copying this many bytes.
_MIN_TCP_PIECE_BYTES = 512 * 1024
# A clear may take this many timeouts, since the master goes through all of its keys.
_CLEAR_TIMEOUT_FACTOR = 8
_HEADER_BYTES = 4096
_UNLABELLED_DIGITS, _LABEL_DIGITS = 112, 32
# The pauses between checks on a value that another server is writing.
_PAUSES_SECONDS = 0, 0.005, 0.02, 0.075, 0.2, 0.2


class MooncakeTier(kvplug.BackingTier):
    # An encoded chunk lies outside the pool, so it would cost a copy.
    default_codec = "none"

    def __init__(self, options: Options) -> None:
        check(options)
        self._prefix = f"{options.prefix}@"  # a prefix cannot contain an @, so one prefix never matches another's keys
        self._min_piece_bytes = _MIN_TCP_PIECE_BYTES if options.protocol == "tcp" else 0
        self._client, self._removals = Client(options), Removals()
        self._was_up = self._connect()

    def share_pool(self, pool: memoryview, descriptor: int) -> None:
        self._client.use_pool(Pool(address_of(pool), len(pool), descriptor, self._min_piece_bytes))
        if self._was_up:
            self._connect()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [found == 1 for found in self._client.request("exist", self._names(keys))]

    def read(self, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        names = self._names(keys)
        lengths: list[int | None] = [None] * len(keys)
        with self._removals.reading(names) as readable:
            sizes = dict(zip(readable, self._client.request("sizes", readable), strict=True))
            left = [position for position, name in enumerate(names) if sizes.get(name)]
            while left:
                # If one request repeats a name, Mooncake fills only the last buffers for it.
                batch = {names[position]: position for position in left}
                buffers = [into[position] for position in batch.values()]
                wanted, action = [sizes[name] for name in batch], "get"
                rooms = [sum(map(len, value)) for value in buffers]
                if all(0 < room <= _HEADER_BYTES for room in rooms):
                    wanted, action = list(map(min, wanted, rooms)), "get_beginnings"
                results = self._client.request(action, list(batch), buffers, wanted, harmless=_ABSENT)
                for position, result in zip(batch.values(), results, strict=True):
                    lengths[position] = None if result < 0 else min(result, sum(map(len, into[position])))
                left = [position for position in left if batch[names[position]] != position]
        return lengths

    def write(self, keys: Sequence[bytes], values: Sequence[kvplug.Buffers]) -> list[bool]:
        by_name = dict(zip(self._names(keys), values, strict=True))
        names, sizes = list(by_name), [sum(map(len, value)) for value in by_name.values()]
        # A put of a name that the master knows reports success, and changes nothing.
        removals = self._remove(names)
        results = self._client.request("put", names, list(by_name.values()), sizes, harmless=[codes.NO_ROOM])
        if results and all(results):
            raise self._client.unavailable(codes.describe(results[0]))
        contested = [name for name, result in zip(names, removals, strict=True) if result == codes.BEING_WRITTEN]
        failed = {name for name, result in zip(names, results, strict=True) if result}
        failed.update(self._wait_for_other_writers(contested))
        return [name not in failed for name in self._names(keys)]

    def delete(self, keys: Sequence[bytes]) -> None:
        self._remove(self._names(keys))

    def clear(self, prefix: bytes) -> int:
        return self._remove_matches(prefix.hex())

    def clear_tenant(self, prefix: bytes, tenant: str) -> int:
        if not tenant:
            return self._remove_matches(f"(?!.{{{_UNLABELLED_DIGITS + _LABEL_DIGITS}}}$){prefix.hex()}")
        return self._remove_matches(f"(?={prefix.hex()}).{{{_UNLABELLED_DIGITS}}}{re.escape(tenant)}$")

    def touch(self, keys: Sequence[bytes]) -> None:
        """Asking for a value renews its lease, and the master evicts those whose leases ended first."""
        self.contains(keys[::-1])

    def close(self) -> None:
        self._client.close()

    def _connect(self) -> bool:
        try:
            self._client.connect()
        except kvplug.UnavailableError as error:
            log.warning("the mooncake tier is down, and will be tried again: %s", error)
            return False
        except BaseException:
            self.close()
            raise
        return True

    def _names(self, keys: Sequence[bytes]) -> list[str]:
        return [self._prefix + key.hex() for key in keys]

    def _remove(self, names: list[str]) -> list[int]:
        with self._removals.removing(names):
            return self._client.request("remove", names, harmless=_ABSENT)

    def _remove_matches(self, pattern: str) -> int:
        """`pattern` matches the beginning of a key, in hex."""
        whole = "^" + self._prefix.replace(".", r"\.") + pattern
        return self._client.request("remove_matches", [whole], timeout_factor=_CLEAR_TIMEOUT_FACTOR)[0]

    def _wait_for_other_writers(self, names: list[str]) -> list[str]:
        """Returns the names that never appear. Their writer may have died, which the master takes long to notice."""
        for pause in _PAUSES_SECONDS:
            if names:
                time.sleep(pause)
                found = self._client.request("exist", names)
                names = [name for name, is_there in zip(names, found, strict=True) if not is_there]
        return names


class _ListingTier(MooncakeTier):
    def __init__(self, options: Options, master_http: str) -> None:
        super().__init__(options)
        self._master_http, self._listing_seconds = master_http, _CLEAR_TIMEOUT_FACTOR * options.timeout_seconds

    def keys(self) -> Iterator[bytes]:
        return list_keys(self._master_http, self._prefix, self._listing_seconds)


def create_tier(options: Options) -> MooncakeTier:
    """Chooses the class by the options, since the service sees from the class whether a tier can list its keys."""
    return MooncakeTier(options) if options.master_http is None else _ListingTier(options, options.master_http)
