"""The `mock` tier: a folder of files that can be told, from any process, to be slow, raise, hang or lie."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

import kvplug

Fault: TypeAlias = Literal["raise", "hang", "lie", "nonsense"] | float
"""A number is a delay in seconds. A call that hangs continues once its fault is removed."""


class Options(msgspec.Struct):
    path: Path


class MockTier(kvplug.BackingTier):
    """A test makes its own instance on the same folder as the service's, to control and inspect the service's tier."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._chunks = path / "chunks"
        self._chunks.mkdir(parents=True, exist_ok=True)

    @property
    def config(self) -> dict[str, str]:
        """This tier's entry for a config's `tiers`."""
        return {"type": "mock", "path": str(self._path)}

    def misbehave(self, **faults: Fault) -> None:
        """Sets each named method's fault. Methods that are not named work normally again."""
        self._publish(self._path / "faults", [msgspec.json.encode(faults)])

    def calls(self, method: str) -> list[bytes]:
        """The keys that a method has been given so far."""
        with suppress(FileNotFoundError):
            return [bytes.fromhex(key) for key in (self._path / method).read_text().split()]
        return []

    def file(self, key: bytes) -> Path:
        return self._chunks / key.hex()

    def stored(self) -> set[bytes]:
        return {bytes.fromhex(name) for name in os.listdir(self._chunks)}

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        lie = self._enter("contains", keys)
        return [] if lie == "nonsense" else [bool(lie) or self.file(key).exists() for key in keys]

    def read(self, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        lie = self._enter("read", keys)
        lengths = [self._read(key, buffers, bool(lie)) for key, buffers in zip(keys, into, strict=True)]
        return [] if lie == "nonsense" else lengths

    def write(self, keys: Sequence[bytes], values: Sequence[kvplug.Buffers]) -> list[bool]:
        lie = self._enter("write", keys)
        for key, buffers in zip(keys, values, strict=True):
            self._publish(self.file(key), buffers[:1] if lie else buffers)
        return [] if lie == "nonsense" else [True] * len(keys)

    def delete(self, keys: Sequence[bytes]) -> None:
        if not self._enter("delete", keys):
            self._unlink(keys)

    def clear(self, prefix: bytes) -> None:
        if not self._enter("clear", [prefix]):
            self._unlink([key for key in self.stored() if key.startswith(prefix)])

    def touch(self, keys: Sequence[bytes]) -> None:
        self._enter("touch", keys)

    def keys(self) -> set[bytes]:
        return self.stored()

    def usage(self) -> kvplug.Usage:
        return kvplug.Usage(chunks="many" if self._enter("usage", []) else len(self.stored()))  # type: ignore[arg-type]

    def close(self) -> None:
        self._enter("close", [])

    def _enter(self, method: str, keys: Sequence[bytes]) -> str | None:
        """Acts out the method's fault, and returns it if it is a kind of lie."""
        with (self._path / method).open("ab", buffering=0) as log:
            log.write("".join(f"{key.hex()}\n" for key in keys).encode())
        while (fault := self._fault(method)) == "hang":
            time.sleep(0.01)
        if fault == "raise":
            raise OSError(f"the mock tier was told to fail in {method}")
        if isinstance(fault, int | float):
            time.sleep(fault)
            return None
        return fault

    def _fault(self, method: str) -> Fault | None:
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self._path / "faults").read_bytes(), type=dict[str, Fault]).get(method)
        return None

    def _read(self, key: bytes, buffers: kvplug.Buffers, lie: bool) -> int | None:
        try:
            with self.file(key).open("rb") as file:
                length = sum(file.readinto(buffer) for buffer in buffers)
        except FileNotFoundError:
            return None
        if lie:
            buffers[-1][-1] ^= 1
        return length

    def _publish(self, target: Path, pieces: Sequence[bytes | memoryview]) -> None:
        with tempfile.NamedTemporaryFile(dir=self._path, delete=False) as file:
            file.writelines(pieces)
        os.replace(file.name, target)

    def _unlink(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self.file(key).unlink(missing_ok=True)


@kvplug.hookimpl
def kvplug_tiers() -> list[kvplug.Provider[kvplug.BackingTier]]:
    return [kvplug.Provider("mock", lambda options: MockTier(options.path), Options)]
