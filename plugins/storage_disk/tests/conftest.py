import os
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import kvplug
from kvplug.testing import MockEngine


class Disk:
    """One folder, and caches over it. With the mock engine a chunk is 8 tokens, and its file 8 KiB."""

    def __init__(self, path, stack):
        self.path, self._stack = path, stack

    def config(self, size="4MiB", **options):
        tier = {"type": "disk", "path": str(self.path), "size": size, **options}
        return {"tiers": [{"type": "cpu", "size": "2MiB"}, tier], "chunk_tokens": 8}

    def size_for(self, chunks):
        return (16 + 2 + 2) * 4096 + chunks * 8192

    def open(self, *args, **options):
        return self._stack.enter_context(kvplug.Cache(self.config(*args, **options)))

    def save(self, *requests, **options):
        with self.open(**options) as cache:
            engine = MockEngine(cache)
            for request in requests:
                engine.save(request)
                cache.flush()

    def load(self, *requests, **options):
        with self.open(**options) as cache:
            engine = MockEngine(cache)
            return [engine.load(request) for request in requests]

    def files(self, pattern="*.kv"):
        return sorted(self.path.rglob(pattern), key=lambda file: -file.lstat().st_mtime_ns)

    def used_bytes(self):
        """As du counts it, but in full for a file that is still being written."""
        total = 0
        for path in [*self.path.glob("kvplug-chunks"), *self.path.glob("kvplug-chunks/**/*")]:
            with suppress(FileNotFoundError):
                found = os.lstat(path)
                total += max(found.st_blocks * 512, found.st_size)
        return total


@pytest.fixture
def disk(tmp_path):
    with ExitStack() as stack:
        yield Disk(tmp_path / "kv", stack)


@pytest.fixture
def small_disk(disk):
    """A real file system of 256 KiB, which only this test sees. Returns a function that remounts it."""
    disk.path.mkdir()
    script = f'mount -t tmpfs -o size=256k none "{disk.path}" && echo && while read mode; do '
    script += f'until mount -o remount,$mode "{disk.path}"; do sleep 0.01; done; echo; done'
    unshare = [] if "KVPLUG_TEST_OWN_MOUNTS" in os.environ else ["unshare", "--map-root-user", "--mount"]
    command = [*unshare, "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        if not shell.stdout.readline():
            pytest.skip("this user may not mount a file system")
        disk.path = Path(f"/proc/{shell.pid}/root{disk.path}")
        yield lambda mode: (shell.stdin.write(f"{mode}\n".encode()), shell.stdout.readline())
