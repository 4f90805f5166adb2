"""Digests of whole files. They are remembered in the user's cache folder, since weights take minutes to read."""

import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvplug.core.keys import fingerprint

log = logging.getLogger("kvplug")

# Each piece is hashed by itself, so that one large file keeps all threads busy. Its size is part of the keys.
_PIECE_BYTES, _READ_BYTES = 64 * 2**20, 2**20
_MOST_THREADS = 16
# A file that has only just changed could change again without getting a new time.
_SETTLED_SECONDS = 2.0


def digests_of(paths: Sequence[Path]) -> list[str]:
    """Raises `OSError` if a file cannot be read, or changes meanwhile."""
    with _memory(paths) as folder:
        began, stamps = time.time(), list(map(_stamp, paths))
        notes = [folder and folder / fingerprint(stamp).hex() for stamp in stamps]
        digests = [_remembered(note) for note in notes]
        unknown = [at for at, digest in enumerate(digests) if not digest]
        for at, digest in zip(unknown, _read([paths[at] for at in unknown]), strict=True):
            if _stamp(paths[at]) != stamps[at]:
                raise OSError(f"{paths[at]} changed while it was read")
            digests[at] = digest
            if (note := notes[at]) and paths[at].stat().st_ctime < began - _SETTLED_SECONDS:
                with suppress(OSError):
                    note.write_text(digest)
    return digests


@contextmanager
def _memory(paths: Sequence[Path]) -> Iterator[Path | None]:
    """The folder of remembered digests. Ranks take turns at one model, so that only the first reads it."""
    with ExitStack() as stack:
        folder: Path | None
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvplug", "digests")
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            name = fingerprint([str(path.resolve()) for path in paths]).hex()
            fcntl.flock(stack.enter_context((folder / f"{name}.lock").open("w")), fcntl.LOCK_EX)
        except (OSError, RuntimeError) as error:
            log.warning("the weights will be read at every start, since their digests cannot be kept: %s", error)
            folder = None
        yield folder


def _stamp(path: Path) -> list[object]:
    """No program can restore the time of a file's last change, as it can its modification time."""
    stat = path.stat()
    return [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _remembered(note: Path | None) -> str:
    with suppress(OSError, ValueError):
        if note and len(digest := bytes.fromhex(note.read_text())) == hashlib.sha256().digest_size:
            return digest.hex()
    return ""


def _read(paths: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as threads:
        files = [
            [threads.submit(_piece, path, start) for start in range(0, path.stat().st_size, _PIECE_BYTES)]
            for path in paths
        ]
        return [hashlib.sha256(b"".join(piece.result() for piece in pieces)).hexdigest() for pieces in files]


def _piece(path: Path, start: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()
