import os

import pytest

from kvplug_storage_disk import transfer


@pytest.mark.parametrize(("size", "sizes_at_start"), [(2**20, [2**20]), (2**20 - 1, [])])
def test_only_a_large_buffered_file_is_written_back_early(tmp_path, monkeypatch, size, sizes_at_start):
    found, call = [], transfer._LIBC.sync_file_range

    def sync_file_range(descriptor, *arguments):
        assert call(descriptor, *arguments) == 0
        found.append(os.fstat(descriptor).st_size)

    monkeypatch.setattr(transfer._LIBC, "sync_file_range", sync_file_range)
    with (tmp_path / "chunk").open("wb") as file:
        transfer.write(file.fileno(), [memoryview(bytes(size))], direct=False)
    assert found == sizes_at_start
