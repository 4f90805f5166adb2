"""The backing-tier contract, over two strings for each value: its first 4 KiB, and the rest.

glide moves one buffer for each string. With two strings, a chunk's header and its bytes in the pool need not be joined.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import glide_sync as glide

import kvplug
from kvplug_storage_valkey import cluster
from kvplug_storage_valkey.clients import Clients
from kvplug_storage_valkey.diagnosis import refuse_wrong_settings
from kvplug_storage_valkey.memory import eviction_problems, read_memory, total_usage
from kvplug_storage_valkey.options import Options
from kvplug_storage_valkey.seen import Seen

log = logging.getLogger("kvplug")

_HEAD_BYTES = 4096
_PAGE_KEYS = 1000


class ValkeyTier(kvplug.BackingTier):
    def __init__(self, options: Options) -> None:
        self._prefix, self._seconds = options.prefix.encode(), options.expire_seconds
        self._own = re.compile(re.escape(self._prefix) + rb"\{((?:[0-9a-f]{2})+)\}:(?:head|body)")
        self._clients = Clients(options)
        self._has_no_touch: bool | None = None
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

    def clear(self, prefix: bytes) -> int:
        return self._clear(f"{prefix.hex()}*", lambda _: True)

    def clear_tenant(self, prefix: bytes, tenant: str) -> int:
        return self._clear(f"{prefix.hex()}*", lambda key: kvplug.tenant_of(key) == tenant)

    def touch(self, keys: Sequence[bytes]) -> None:
        names = [self._names(key) for key in reversed(keys)]
        commands: list[list[str | bytes]]
        if self._seconds is None:
            commands = [["TOUCH", *pair] for pair in names]
        else:
            commands = [["EXPIRE", name, str(self._seconds)] for pair in names for name in pair]
        if commands:
            self._clients.run(lambda client: _raise_if_all_failed(_pipeline(client, commands)))

    def keys(self) -> Iterator[bytes]:
        seen = Seen()
        # Each page borrows a client anew, since the caller may take minutes.
        for page in self._scan(self._clients.run, "*:head"):
            yield from filter(seen.add, page)

    def usage(self) -> kvplug.Usage:
        """The memory of all the primaries, including whatever else they hold."""
        return total_usage(self._clients.run(read_memory))

    def check_settings(self) -> list[tuple[str, str]]:
        return eviction_problems(self._clients.run(read_memory), keys_expire=self._seconds is not None)

    def close(self) -> None:
        self._clients.close()

    def _names(self, key: bytes) -> tuple[bytes, bytes]:
        """The names of a key's two strings. The braces put both on the same node of a cluster."""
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
        """For each key, the error of its node, if any.

        In a cluster, glide retries a failing command for seconds unless it is in a pipeline. So a pipeline checks the
        nodes first.
        """
        if not cluster.is_cluster(client):
            return [None] * len(keys)
        return [count if isinstance(count, glide.GlideError) else None for count in self._count_strings(client, keys)]

    def _read(self, client: Any, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        errors = self._find_errors(client, keys)
        lengths: list[int | None] = [None] * len(keys)
        reachable = [position for position, error in enumerate(errors) if error is None]
        wants_headers = all(sum(map(len, buffers)) <= _HEAD_BYTES for buffers in into)
        read = self._read_heads if wants_headers else self._read_together
        found = read(client, [keys[at] for at in reachable], [into[at] for at in reachable])
        for position, length in zip(reachable, found, strict=True):
            lengths[position] = length
        for position, error in enumerate(errors):
            if _is_moving(error):
                strings = _pipeline(client, [["GET", name] for name in self._names(keys[position])])
                lengths[position] = _copy(strings, into[position])
        return lengths

    def _read_together(self, client: Any, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        # Read straight into the buffers, if each value has exactly a head buffer and a body buffer.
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
        return _copy(client.mget(list(self._names(key))), into)

    def _read_heads(self, client: Any, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        """Expiry and `kvplug ls` read every head, which should not make old chunks look recently used."""
        if self._has_no_touch is None:  # it came with Redis 7.2
            (answer,) = _pipeline(client, [["CLIENT", "NO-TOUCH", "OFF"]])
            self._has_no_touch = not isinstance(answer, glide.GlideError)
        pairs = [[["GET", head], ["EXISTS", body]] for head, body in map(self._names, keys)]
        commands = [command for pair in pairs for command in pair]
        if not commands:
            return []
        if not self._has_no_touch:
            answers = _pipeline(client, commands)
        elif cluster.is_cluster(client):  # where a transaction has only one slot
            answers = [answer for pair in pairs for answer in _without_touching(client, pair)]
        else:
            answers = _without_touching(client, commands)
        _raise_if_all_failed(answers)
        return [
            _copy([head], buffers) if bodies == 1 else None
            for head, bodies, buffers in zip(answers[::2], answers[1::2], into, strict=True)
        ]

    def _write(self, client: Any, keys: Sequence[bytes], values: Sequence[kvplug.Buffers]) -> list[bool]:
        written, failure = [], None
        for key, value, known_error in zip(keys, values, self._find_errors(client, keys), strict=True):
            try:
                if known_error is None:
                    self._write_one(client, key, value)
                written.append(known_error is None)
            except glide.RequestError as error:
                # After other errors the next key may work. After these, each key would take as long to fail.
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

    def _delete(self, client: Any, keys: Iterable[bytes]) -> int:
        """Returns how many had both of their strings."""
        # One string at a time, since the two are on different nodes while their slot moves.
        commands = [["UNLINK", name] for key in keys for name in self._names(key)]
        counts = client.exec(_batch(client, commands), raise_on_error=True) if commands else []
        return sum(pair == (1, 1) for pair in zip(counts[::2], counts[1::2], strict=True))

    def _clear(self, pattern: str, matches: Callable[[bytes], bool]) -> int:
        counts: list[int] = []

        # Scan with one client, so that the scan restarts after a failover: a cursor means nothing to another node.
        def clear(client: Any) -> None:
            for page in self._scan(lambda work: work(client), pattern):
                counts.append(self._delete(client, filter(matches, page)))

        self._clients.run(clear)
        return sum(counts)

    def _scan(self, run: Callable[[Callable[[Any], Any]], Any], pattern: str) -> Iterator[set[bytes]]:
        """Pages of the keys that have a string whose name, after the brace, matches. `run` supplies the client."""
        whole_pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", self._prefix) + b"{" + pattern.encode()
        for route in run(lambda client: cluster.routes_to_primaries(client) if cluster.is_cluster(client) else [None]):
            cursor = None
            while cursor != b"0":
                command = ["SCAN", cursor or b"0", "MATCH", whole_pattern, "COUNT", str(_PAGE_KEYS)]
                cursor, names = run(partial(_ask, command, route))
                yield {bytes.fromhex(match[1].decode()) for match in map(self._own.fullmatch, names) if match}


def _ask(command: list[Any], route: glide.Route | None, client: Any) -> Any:
    return client.custom_command(command, route) if route else client.custom_command(command)


def _without_touching(client: Any, commands: Sequence[Sequence[Any]]) -> list[Any]:
    """Runs commands without marking keys as used. A transaction makes sure that NO-TOUCH is turned off again."""
    batch = (glide.ClusterBatch if cluster.is_cluster(client) else glide.Batch)(is_atomic=True)
    for command in ["CLIENT", "NO-TOUCH", "ON"], *commands, ["CLIENT", "NO-TOUCH", "OFF"]:
        batch.custom_command(list(command))
    options = None
    if cluster.is_cluster(client):  # glide would take ON and OFF for keys
        options = glide.ClusterBatchOptions(route=glide.SlotKeyRoute(glide.SlotType.PRIMARY, commands[0][1].decode()))
    return list(client.exec(batch, raise_on_error=False, options=options))[1:-1]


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
    """A batch of commands. If `first` has strings, they are set before the commands, in one transaction."""
    batch = (glide.ClusterBatch if cluster.is_cluster(client) else glide.Batch)(is_atomic=bool(first))
    if first:
        batch.mset(first)
    for command in commands:
        batch.custom_command(list(command))
    return batch
