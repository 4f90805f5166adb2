"""Lists the store's keys through the master's HTTP port, since Mooncake's client has no call for that."""

import http.client
import re
from collections.abc import Iterator
from contextlib import closing

import kvplug

_READ_BYTES = 256 * 1024


def list_keys(address: str, prefix: str, seconds: float) -> Iterator[bytes]:
    """The keys whose names begin with `prefix`. Raises UnavailableError rather than give only some."""
    own = re.compile(re.escape(prefix).encode() + rb"((?:[0-9a-f]{2})+)")
    # The whole reply is taken first, since the master would not wait minutes for its reader.
    pages, rest = [], b""
    try:
        with closing(http.client.HTTPConnection(address, timeout=seconds)) as connection:
            connection.request("GET", "/get_all_keys")
            if (reply := connection.getresponse()).status != http.client.OK:
                raise OSError(f"it answers with status {reply.status}")
            while more := reply.read(_READ_BYTES):
                *names, rest = (rest + more).split(b"\n")
                pages.append(_pack(bytes.fromhex(match[1].decode()) for match in map(own.fullmatch, names) if match))
            if reply.length:
                raise OSError("the reply was cut off")
    except (OSError, http.client.HTTPException) as error:
        raise kvplug.UnavailableError(f"master_http: {address} gives no list of keys: {error}") from None
    while pages:
        for length, keys in pages.pop().items():
            yield from (bytes(keys[at : at + length]) for at in range(0, len(keys), length))


def _pack(keys: Iterator[bytes]) -> dict[int, bytearray]:
    """Joins the keys of each length into one bytearray, which takes half the memory of a list."""
    packed: dict[int, bytearray] = {}
    for key in keys:
        packed.setdefault(len(key), bytearray()).extend(key)
    return packed
