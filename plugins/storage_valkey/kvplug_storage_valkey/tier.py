"""The backing-tier contract, over two strings for each value: its first 4 KiB, and the rest.

The client moves one buffer a string. Apart, the chunk's header and its bytes in the pool need no joining.
"""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import glide_sync as glide

import kvplug
from kvplug_storage_valkey import cluster
from kvplug_storage_valkey.clients import Clients
from kvplug_storage_valkey.diagnosis import refuse_wrong_settings
from kvplug_storage_valkey.memory import eviction_problems, read_memory, total_usage
from kvplug_storage_valkey.options import Options

log = logging.getLogger("kvplug")

_HEAD_BYTES = 4096
_PAGE_KEYS = 1000


class ValkeyTier(kvplug.BackingTier):
    def __init__(self, options: Options) -> None:
        self._prefix, self._seconds = options.prefix.encode(), options.expire_seconds
        self._own = re.compile(re.escape(self._prefix) + rb"\{((?:[0-9a-f]{2})+)\}:(head|body)")
        self._clients = Clients(options)
        try:
            self.contains([b"\0"])
        except kvplug.UnavailableError as error:
            refuse_wrong_settings(options)
            log.warning("the valkey tier is down, and will be tried again: %s", error)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return self._clients.run(lambda client: self._contains(client, keys)) if keys else []

    def read(self, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        return self._clients.run(lambda client: self._read(client, keys, into)) if keys else []

    def write(self, keys: Sequence[bytes], values: Sequence[kvplug.Buffers]) -> list[bool]:
        return self._clients.run(lambda client: self._write(client, keys, values)) if keys else []

    def delete(self, keys: Sequence[bytes]) -> None:
        if keys:
            self._clients.run(lambda client: self._delete(client, keys))

    def clear(self, prefix: bytes) -> None:
        self._clients.run(lambda client: self._scan(client, prefix, lambda page: self._delete(client, dict(page))))

    def touch(self, keys: Sequence[bytes]) -> None:
        names = [self._names(key) for key in reversed(keys)]
        commands: list[list[str | bytes]]
        if self._seconds is None:
            commands = [["TOUCH", *pair] for pair in names]
        else:
            commands = [["EXPIRE", name, str(self._seconds)] for pair in names for name in pair]
        if commands:
            self._clients.run(lambda client: _raise_if_all_failed(_pipeline(client, commands)))

    def keys(self) -> set[bytes]:
        found: set[bytes] = set()

        def collect(page: list[tuple[bytes, bytes]]) -> None:
            found.update(key for key, part in page if part == b"head")

        self._clients.run(lambda client: self._scan(client, b"", collect))
        return found

    def usage(self) -> kvplug.Usage:
        """Of all the primaries, and whatever else they hold."""
        return total_usage(self._clients.run(read_memory))

    def check_settings(self) -> list[tuple[str, str]]:
        return eviction_problems(self._clients.run(read_memory), keys_expire=self._seconds is not None)

    def close(self) -> None:
        self._clients.close()

    def _names(self, key: bytes) -> tuple[bytes, bytes]:
        """The braces put both on one node."""
        stem = b"%s{%s}" % (self._prefix, key.hex().encode())
        return stem + b":head", stem + b":body"

    def _contains(self, client: Any, keys: Sequence[bytes]) -> list[bool]:
        counts = self._count_strings(client, keys)
        return [
            _pipeline(client, [["EXISTS", name] for name in self._names(key)]) == [1, 1]
            if _is_moving(count)
            else count == 2
            for key, count in zip(keys, counts, strict=True)
        ]

    def _count_strings(self, client: Any, keys: Sequence[bytes]) -> list[Any]:
        """For each key, how many of its two strings there are, or its node's error."""
        counts = _pipeline(client, [["EXISTS", *self._names(key)] for key in keys])
        if not any(map(_is_moving, counts)):
            _raise_if_all_failed(counts)
        return counts

    def _find_errors(self, client: Any, keys: Sequence[bytes]) -> list[glide.GlideError | None]:
        """In a cluster, glide retries a failing command for seconds, unless it is in a pipeline. So one goes first."""
        if not cluster.is_cluster(client):
            return [None] * len(keys)
        return [count if isinstance(count, glide.GlideError) else None for count in self._count_strings(client, keys)]

    def _read(self, client: Any, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        errors = self._find_errors(client, keys)
        lengths: list[int | None] = [None] * len(keys)
        reachable = [position for position, error in enumerate(errors) if error is None]
        found = self._read_together(client, [keys[at] for at in reachable], [into[at] for at in reachable])
        for position, length in zip(reachable, found, strict=True):
            lengths[position] = length
        for position, error in enumerate(errors):
            if _is_moving(error):
                strings = _pipeline(client, [["GET", name] for name in self._names(keys[position])])
                lengths[position] = _copy(strings, into[position])
        return lengths

    def _read_together(self, client: Any, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        # Straight into the buffers, where each value has just these two.
        if keys and all(len(buffers) == 2 and len(buffers[0]) == _HEAD_BYTES for buffers in into):
            try:
                names = [name for key in keys for name in self._names(key)]
                lengths = client.mget(names, buffers=[buffer for buffers in into for buffer in buffers])
                pairs = zip(lengths[::2], lengths[1::2], strict=True)
                return [None if None in pair else sum(map(int, pair)) for pair in pairs]
            except glide.RequestError as error:
                if "buffer capacity" not in str(error):
                    raise
        return [self._read_and_copy(client, key, buffers) for key, buffers in zip(keys, into, strict=True)]

    def _read_and_copy(self, client: Any, key: bytes, into: kvplug.Buffers) -> int | None:
        head, body = self._names(key)
        if sum(map(len, into)) <= _HEAD_BYTES:  # as `kvplug verify` asks first
            return _copy([client.get(head), b"" if client.exists([body]) else None], into)
        return _copy(client.mget([head, body]), into)

    def _write(self, client: Any, keys: Sequence[bytes], values: Sequence[kvplug.Buffers]) -> list[bool]:
        written, failure = [], None
        for key, value, known_error in zip(keys, values, self._find_errors(client, keys), strict=True):
            try:
                if known_error is None:
                    self._write_one(client, key, value)
                written.append(known_error is None)
            except glide.RequestError as error:
                # Other keys may fare better, but after these each would take as long to fail.
                if isinstance(error, glide.TimeoutError | glide.ConnectionError):
                    raise
                written.append(False)
                failure = error.with_traceback(None)
        if failure and not any(written):
            raise failure
        return written

    def _write_one(self, client: Any, key: bytes, value: kvplug.Buffers) -> None:
        if len(value) != 2 or len(value[0]) != _HEAD_BYTES:
            joined = memoryview(b"".join(value))
            value = [joined[:_HEAD_BYTES], joined[_HEAD_BYTES:]]
        strings = dict(zip(self._names(key), value, strict=True))
        if self._seconds is None:
            client.mset(strings)
        else:
            expiries = [["EXPIRE", name, str(self._seconds)] for name in strings]
            client.exec(_batch(client, expiries, first=strings), raise_on_error=True)

    def _delete(self, client: Any, keys: Iterable[bytes]) -> None:
        # One string at a time, since the two are on different nodes while their slot moves.
        if commands := [["UNLINK", name] for key in keys for name in self._names(key)]:
            client.exec(_batch(client, commands), raise_on_error=True)

    def _scan(self, client: Any, prefix: bytes, on_page: Callable[[list[tuple[bytes, bytes]]], None]) -> None:
        """A page lists the strings found, each as its key and b"head" or b"body"."""
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", self._prefix) + b"{" + prefix.hex().encode() + b"*"
        routes = [[route] for route in cluster.routes_to_primaries(client)] if cluster.is_cluster(client) else [[]]
        for route in routes:
            cursor = None
            while cursor != b"0":
                command = ["SCAN", cursor or b"0", "MATCH", pattern, "COUNT", str(_PAGE_KEYS)]
                cursor, names = client.custom_command(command, *route)
                matches = filter(None, map(self._own.fullmatch, names))
                on_page([(bytes.fromhex(match[1].decode()), match[2]) for match in matches])


def _pipeline(client: Any, commands: Iterable[Sequence[Any]]) -> list[Any]:
    """One round trip to each node. A node that fails costs only its own answers, which are then errors."""
    return list(client.exec(_batch(client, commands), raise_on_error=False))


def _raise_if_all_failed(answers: list[Any]) -> None:
    if all(isinstance(answer, glide.GlideError) for answer in answers):
        raise answers[0]


def _is_moving(answer: object) -> bool:
    """Whether a command on both strings was refused because their slot is moving to another node."""
    return isinstance(answer, glide.GlideError) and "tryagain" in str(answer).lower()


def _copy(strings: Sequence[Any], into: kvplug.Buffers) -> int | None:
    if not all(isinstance(string, bytes) for string in strings):
        return None
    value, length = memoryview(b"".join(filter(None, strings))), 0
    for buffer in into:
        piece = value[length : length + len(buffer)]
        buffer[: len(piece)], length = piece, length + len(piece)
    return length


def _batch(client: Any, commands: Iterable[Sequence[Any]], first: dict[Any, Any] | None = None) -> Any:
    """With strings to set `first`, it is a transaction."""
    batch = (glide.ClusterBatch if cluster.is_cluster(client) else glide.Batch)(is_atomic=bool(first))
    if first:
        batch.mset(first)
    for command in commands:
        batch.custom_command(list(command))
    return batch
