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
from kvplug.core.sizes import format_size

log = logging.getLogger("kvplug")

# Each piece is hashed by itself, so that one large file keeps all threads busy. Its size is part of the keys.
_PIECE_BYTES, _READ_BYTES = 64 * 2**20, 2**20
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_MAX_THREADS = 16
_SLOW_BYTES = 4 * 2**30  # reading this much is worth a line in the log
# A file that has only just changed could change again without getting a new time.
_SETTLED_SECONDS = 2.0


def digests_of(paths: Sequence[Path]) -> list[str]:
    """Returns each file's digest. Raises `OSError` if a file cannot be read, or changes while it is read."""
    with _locked_digest_folder(paths) as folder:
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


def digest_of_samples(path: Path, size: int) -> str:
    digest, last = hashlib.sha256(), max(size - _SAMPLE_BYTES, 0)
    with path.open("rb", buffering=0) as file:
        for sample in range(_SAMPLES):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, last * sample // (_SAMPLES - 1)))
    return digest.hexdigest()


@contextmanager
def _locked_digest_folder(paths: Sequence[Path]) -> Iterator[Path | None]:
    """Yields the folder of remembered digests.

    A lock for each model ensures that only the first rank reads the files.
    """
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
    """Describes a file so that any change to it shows.

    No program can set a file's change time back. The samples are for container images, whose files have fixed times.
    """
    stat = path.stat()
    samples = digest_of_samples(path, stat.st_size)
    return [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, samples]


def _remembered(note: Path | None) -> str:
    with suppress(OSError, ValueError):
        if note and len(digest := bytes.fromhex(note.read_text())) == hashlib.sha256().digest_size:
            return digest.hex()
    return ""


def _read(paths: Sequence[Path]) -> list[str]:
    sizes = [path.stat().st_size for path in paths]
    if sum(sizes) >= _SLOW_BYTES:
        log.warning("reading %s of weights in %s for their fingerprint", format_size(sum(sizes)), paths[0].parent)
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS))
    try:
        files = [
            [threads.submit(_piece, path, start) for start in range(0, size, _PIECE_BYTES)]
            for path, size in zip(paths, sizes, strict=True)
        ]
        return [hashlib.sha256(b"".join(piece.result() for piece in pieces)).hexdigest() for pieces in files]
    finally:
        threads.shutdown(cancel_futures=True)  # Ctrl-C and errors must not wait for the other pieces


def _piece(path: Path, start: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()
