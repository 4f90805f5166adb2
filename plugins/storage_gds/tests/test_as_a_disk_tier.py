"""The disk tier's own tests of damage, crashes and the limit, with gds below the pool and in its place."""

import inspect
import runpy
from pathlib import Path

import pytest

# These never reach a worker's half.
SERVICE_ONLY = ("writers_that_share", "a_scan_leaves", "any_buffers", "verify_finds", "clear_needs_no", "settings_that")
# These expect the pool to serve what the disk cannot take, or a hit. test_direct.py has their twins.
NEED_A_POOL = ("from_the_pool", "stopped_with_the_lock", "a_full_disk", "a_read_only_disk")

for file in "test_crashes.py", "test_files.py", "test_limit.py":
    for name, found in runpy.run_path(str(Path(__file__).parents[2] / "storage_disk/tests" / file)).items():
        if inspect.isfunction(found) and name.startswith("test_") and not any(word in name for word in SERVICE_ONLY):
            places = ["below cpu"] + ["first"] * (not any(word in name for word in NEED_A_POOL))
            globals()[name] = pytest.mark.parametrize("disk", places, indirect=True)(found)
