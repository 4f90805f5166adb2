import json
import re
from pathlib import Path

import pytest

import kvplug
from kvplug.testing import MockEngine, MockRequest, wait_until

ARENA_BYTES = 64 * 2**20


def extra_arenas(process):
    """glibc reserves an aligned 64 MiB for each arena but the first, and opens only its beginning."""
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    reserved = re.findall(r"(?m)^(\w+)-(\w+) ---p 0+ 00:00 0 *$", maps)
    ranges = [(int(start, 16), int(end, 16)) for start, end in reserved]
    return sum(end % ARENA_BYTES == 0 and ARENA_BYTES / 2 < end - start < ARENA_BYTES for start, end in ranges)


@pytest.mark.parametrize("operators_choice", [None, "8"])
def test_a_server_has_one_arena_unless_the_operator_chose(start_server, tier, monkeypatch, operators_choice):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    if operators_choice:
        monkeypatch.setenv("MALLOC_ARENA_MAX", operators_choice)
    server = start_server(below=[tier])
    with kvplug.Cache({**server.config, "connect_seconds": 60}) as cache:
        MockEngine(cache).save(MockRequest(range(64)))
        cache.flush()
        assert bool(extra_arenas(server.process)) == bool(operators_choice)


def test_a_servers_collections_are_rare_and_leave_out_its_modules(start_server, install_plugin, monkeypatch, tmp_path):
    source = f"""
        import gc, json, os
        class Plugin:
            @kvplug.hookimpl
            def kvplug_events(self):
                is_walked = any(each is vars(kvplug) for each in gc.get_objects())
                with open({str(tmp_path / "draft")!r}, "w") as file:
                    json.dump([gc.get_threshold()[0], is_walked], file)
                os.rename(file.name, {str(tmp_path / "collector")!r})
    """
    install_plugin("collector", source, "Plugin")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    with kvplug.Cache({**start_server(plugins=["collector"]).config, "connect_seconds": 60}) as cache:
        MockEngine(cache).save(MockRequest(range(64)))
        wait_until((tmp_path / "collector").exists)
    threshold, is_walked = json.loads((tmp_path / "collector").read_text())
    assert (threshold >= 10_000, is_walked) == (True, False)
