"""`kvplug plugins` and `kvplug new-plugin`. The tutorial's test installs and uses what that writes."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kvplug
from kvplug.cli import app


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
    assert len(source.read_text().splitlines()) < 60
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
