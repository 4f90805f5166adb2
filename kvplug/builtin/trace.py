"""The `trace` plugin: records lookups in Mooncake's format, for `kvplug simulate`."""

import hashlib
import logging
import os
import secrets
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

import kvplug

log = logging.getLogger("kvplug")


class Recorder:
    PLUGIN_API = 1

    class Options(msgspec.Struct, frozen=True):
        path: Path
        size: kvplug.Size = kvplug.Size(1024**3)

    def __init__(self, options: Options) -> None:
        self._options, self._began, self._is_full = options, time.monotonic(), False
        # The secret is never written out, so that nobody can check whether the trace has a prompt that they guess.
        self._secret = secrets.token_bytes(32)
        try:
            self._file = open(options.path, "ab", buffering=0, opener=partial(os.open, mode=0o600))  # noqa: SIM115
        except OSError as error:
            raise kvplug.ConfigError(f"cannot record a trace in {options.path}: {error.strerror}") from None

    @kvplug.hookimpl
    def kvplug_events(self, events: Sequence[kvplug.Event]) -> None:
        lookups = [event for event in events if isinstance(event, kvplug.LookedUp)]
        if self._is_full or not (lines := b"".join(map(self._line, lookups))):
            return
        if (size := os.fstat(self._file.fileno()).st_size) + len(lines) > self._options.size:
            self._is_full = True
            log.warning("the trace %s has reached its size, and ends here", self._options.path)
        elif self._file.write(lines) < len(lines):
            self._file.truncate(size)  # half a line would spoil the next
            raise OSError(f"there is no room for the trace {self._options.path}")

    def close(self) -> None:
        self._file.close()

    def _line(self, event: kvplug.LookedUp) -> bytes:
        digests = (hashlib.blake2b(key, key=self._secret, digest_size=8).digest() for key in event.keys)
        ids = [int.from_bytes(digest, "big") >> 11 for digest in digests]  # 53 bits, which any JSON reader keeps
        request = {
            "timestamp": int(1000 * (time.monotonic() - self._began)),
            "input_length": len(ids) * event.chunk_tokens
            + min(event.missed_tokens.get("tail", 0), event.chunk_tokens - 1),
            "output_length": 0,
            "hash_ids": ids,
            "block_tokens": event.chunk_tokens,
        }
        return msgspec.json.encode(request) + b"\n"
