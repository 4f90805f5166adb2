"""`kvplug plugins` and `kvplug new-plugin`. The tutorial's test installs and uses what that writes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kvplug
from kvplug.cli import app
from kvplug.testing import MockEngine, MockRequest


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_each_plugin_is_listed_with_its_offers_or_with_what_is_wrong(install_plugin):
    broken = {
        "needy": ("import absent_library", "No module named 'absent_library'"),
        "future": ("PLUGIN_API = 99", "'future' from acme_future_1 1.0 is for plugin API 99"),
        "rude": ("print('noise'); raise SystemExit(3)", "SystemExit"),
        "typo": ("@kvplug.hookimpl\ndef kvplug_tier(): pass", "nearest is 'kvplug_tiers'"),
        "misnamed": ("@kvplug.hookimpl\ndef kvplug_tiers(): yield kvplug.Provider('other', int)", "of that name"),
    }
    for name, (source, _) in broken.items():
        install_plugin(name, source)
    install_plugin("watch", "@kvplug.hookimpl\ndef kvplug_events(events): pass")
    found = {plugin.pop("name"): plugin for plugin in json.loads(run("plugins", "--json"))}
    assert found["disk"] == {
        "distribution": "kvplug-storage-disk",
        "version": "0.1.0",
        "offers": ["tier"],
        "error": None,
    }
    assert (found["watch"]["offers"], found["vllm"]["offers"]) == (["hook kvplug_events"], ["engine"])
    assert {name for name, plugin in found.items() if plugin["error"]} == broken.keys()
    table = run("plugins")
    assert all(reason in found[name]["error"] and reason in table for name, (_, reason) in broken.items())


def test_a_new_tier_is_short_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("new-plugin", "My_store-2")
    source = Path("My_store-2/kvplug_my_store_2.py")
    assert len(source.read_text().splitlines()) < 100
    source.write_text("mine")
    for name, reason in {
        "My_store-2": "left alone",
        "../x": "cannot name",
        "": "cannot name",
        "Disk": "already",
        "storage-s3": "already",
    }.items():
        with pytest.raises(kvplug.InputError, match=reason):
            run("new-plugin", name)
    assert (source.read_text(), len(list(tmp_path.iterdir()))) == ("mine", 1)


@pytest.fixture
def new_plugin(tmp_path, monkeypatch):
    """Makes one, and gives it the entry point of its pyproject.toml. Returns the settings that its README shows."""
    monkeypatch.chdir(tmp_path)

    def new_plugin(kind):
        name = f"my-{kind}"
        run("new-plugin", name, "--kind", kind)
        entry_point = re.search(r'entry-points.kvplug]\n(.*) = "(.*)"', Path(name, "pyproject.toml").read_text())
        (metadata := Path(name, f"my_{kind}-1.0.dist-info")).mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: my_{kind}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[kvplug]\n{entry_point[1]} = {entry_point[2]}\n")
        monkeypatch.syspath_prepend(tmp_path / name)
        return re.search(r"(?s)```toml\n(.*?)```", Path(name, "README.md").read_text())[1]

    return new_plugin


def test_the_tests_of_each_kind_pass(new_plugin):
    kinds = "tier", "eviction", "observer"
    for kind in kinds:
        new_plugin(kind)
    folders = [f"my-{kind}" for kind in kinds]
    command = [sys.executable, "-m", "pytest", "-v", "-o", f"pythonpath={' '.join(folders)}", "-c", "pytest.ini"]
    Path("pytest.ini").touch()  # one run for all three, which is quicker
    done = subprocess.run(command + folders, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(re.search(f"{folder}/.* PASSED", done.stdout) for folder in folders)


def test_each_kind_works_in_a_cache_as_its_readme_says(new_plugin):
    eviction, tier, observer = map(new_plugin, ("eviction", "tier", "observer"))
    pool = 'chunk_tokens = 8\n[[tiers]]\ntype = "cpu"\nsize = "128KiB"\n'
    Path("kvplug.toml").write_text(eviction + pool + tier.replace("10GiB", "64KiB") + observer)
    requests = [MockRequest([number] * 32) for number in range(12)]
    with kvplug.Cache("kvplug.toml") as cache:
        engine = MockEngine(cache)
        for request in requests:
            assert engine.save(request) == 32
            cache.flush()
        assert not cache.status().faults
    assert 32 * 1024 < sum(file.stat().st_size for file in Path("kv").iterdir()) <= 64 * 1024

    with kvplug.Cache("kvplug.toml") as cache:
        engine = MockEngine(cache)
        assert [engine.load(requests[number]) for number in (0, -1)] == [0, 32]
        cache.flush()
    lookups = map(json.loads, Path("lookups.jsonl").read_text().splitlines())
    assert [(lookup["hit_tokens"], lookup["missed_tokens"]) for lookup in lookups][-2:] == [(0, 32), (32, 0)]
