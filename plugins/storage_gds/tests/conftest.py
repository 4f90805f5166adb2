"""With KVPLUG_TEST_CUFILE, which `make test-cufile` sets, workers go through the real libcufile."""

import functools
import os
import runpy
from contextlib import ExitStack
from pathlib import Path

import pytest

from kvplug.testing import wait_until
from kvplug_storage_gds import library, tier

OF_THE_DISK_TIER = runpy.run_path(str(Path(__file__).parents[2] / "storage_disk/tests/conftest.py"))
Disk, small_disk = OF_THE_DISK_TIER["Disk"], OF_THE_DISK_TIER["small_disk"]
REAL = "KVPLUG_TEST_CUFILE" in os.environ


class Gds(Disk):
    is_first, through_cufile = False, REAL

    def config(self, size="4MiB", **options):
        config = super().config(size, **{"type": "gds", "cufile": "always" if REAL else "auto", **options})
        return {**config, "tiers": config["tiers"][self.is_first :]}


@pytest.fixture(scope="session")
def verdicts():
    return functools.cache(lambda strict, real=tier.try_cufile: real(Path("."), strict=strict, seconds=30))


@pytest.fixture(params=["below cpu", "first"])
def disk(request, tmp_path, monkeypatch, verdicts):
    if REAL:
        # No byte goes the plain way while the library is being tried, and it is tried only once.
        def prepare(self, device, real=tier.GdsTier.prepare):
            real(self, device)
            assert wait_until(lambda: "being tried" not in self.describe() and self.describe()).startswith("cuFile")

        def move(*arguments, real=library.CuFile.move, **options):
            real(*arguments, **options)
            disk.moves += 1

        monkeypatch.setattr(tier.GdsTier, "prepare", prepare)
        monkeypatch.setattr(library.CuFile, "move", move)
        monkeypatch.setattr(tier, "try_cufile", lambda _, strict, seconds: verdicts(strict))
    with ExitStack() as stack:
        disk = Gds(tmp_path / "kv", stack)
        disk.is_first, disk.moves = request.param == "first", 0
        yield disk
