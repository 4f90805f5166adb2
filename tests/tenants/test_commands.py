"""`kvplug clear --tenant`, `kvplug ls` and `kvplug verify --reencrypt`."""

import json

import pytest
from typer.testing import CliRunner

import kvplug
from kvplug.cli import app
from kvplug.testing import MockEngine, MockRequest

ALICE, BOB = MockRequest(range(64), "älice 1"), MockRequest(range(32), "bob")


def run(config, *arguments, stdin=None):
    return CliRunner().invoke(app, [*arguments, "--config", str(config)], input=stdin)


def rows(config, *arguments):
    return json.loads(run(config, "ls", "--json", *arguments).stdout)["rows"]


@pytest.fixture
def config(tmp_path, start, disk):
    """Of a disk with two models and two tenants, and no server."""
    cache = start(disk)
    for name in ("first", "second\x1b[2J"):
        engine = MockEngine(cache, name, revision="r1")
        engine.save(ALICE), engine.save(BOB)
    start()
    (path := tmp_path / "kvplug.json").write_text(json.dumps({"tiers": [disk]}))
    return path


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n"])
def test_the_salt_comes_from_standard_input(config, files, saved):
    result = run(config, "clear", "--tenant", "-", stdin=saved.format(ALICE.salt).encode())
    assert (result.exit_code, len(files())) == (0, 8)
    assert "disk: removed 16 chunks" in result.output
    assert "lice" not in result.output


@pytest.mark.parametrize("stdin", [b"", b"\n", b"bob\nalice\n", "bob".encode("utf-16")])
def test_a_salt_that_is_not_one_is_refused(config, files, stdin):
    assert isinstance(run(config, "clear", "--tenant", "-", stdin=stdin).exception, kvplug.InputError)
    assert len(files()) == 24


def test_a_dry_run_a_refused_confirmation_and_a_wrong_name_remove_nothing(config, files):
    assert "disk: 8 chunks" in run(config, "clear", "--tenant", "bob", "--dry-run").output
    assert run(config, "clear", "--confirm", stdin="n\n").exit_code == 1
    for wrong in (["--tenant", "carol"], ["--model", "third"]):
        result = run(config, "clear", *wrong)
        assert (result.exit_code, "Nothing matched" in result.output) == (0, True)
    mistyped = run(config, "clear", "--tenant", "carol").output
    assert ("check the salt" in mistyped, "Cleared" in mistyped) == (True, False)
    assert len(files()) == 24
    assert "disk: removed 24 chunks" in run(config, "clear", "--confirm", stdin="y\n").output


def test_ls_adds_up_what_the_files_hold(config, files):
    found = rows(config)
    assert {(row["model"], row["revision"], row["tenant"], row["tier"], row["chunks"]) for row in found} == {
        (name, "r1", kvplug.tenant_label(request.salt), "disk", len(request.tokens) // 8)
        for name in ("first", "second\x1b[2J")
        for request in (ALICE, BOB)
    }
    assert sum(row["bytes"] for row in found) == sum(path.stat().st_size for path in files())
    assert all(0 <= row["newest_age_seconds"] <= row["oldest_age_seconds"] < 600 for row in found)
    assert [row["chunks"] for row in rows(config, "--by", "tenant")] == [16, 8]
    assert [row["chunks"] for row in rows(config, "--model", "first", "--tenant", "bob")] == [4]
    table = run(config, "ls").stdout
    assert (found[0]["tenant"] in table, "\x1b" in table) == (True, False)
    assert "removed 16" in run(config, "clear", "--tenant-label", found[0]["tenant"]).output


def test_through_a_server_a_failing_tier_fails_the_command(start_server, tier):
    server = start_server(below=[tier])
    with kvplug.Cache(server.config) as cache:
        engine = MockEngine(cache)
        engine.save(BOB), engine.save(MockRequest(range(8))), cache.flush()
    assert sorted((row["tier"], row["chunks"]) for row in rows(server.config_file, "--by", "tier")) == [
        ("cpu", 5),
        ("mock", 5),
    ]
    tier.misbehave(delete="raise")
    result = run(server.config_file, "clear", "--tenant", "bob", "--json")
    answer = json.loads(result.stdout)
    assert (result.exit_code, answer["ok"], answer["pool_chunks_removed"]) == (1, False, 4)
    tier.misbehave()
    result = run(server.config_file, "clear", "--tenant", "bob")
    assert (result.exit_code, "may remain (1 in cpu, 1 in mock)" in result.output) == (0, True)


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_reencrypting_retires_a_key_and_keeps_the_ages(tmp_path, start, disk, files, monkeypatch, codec):
    monkeypatch.setenv("OLD", "01" * 32), monkeypatch.setenv("NEW", "02" * 32)
    engine = MockEngine(cache := start(disk | {"encryption_key_env": "OLD", "codec": codec}))
    engine.save(ALICE)
    engine.models[0].store(engine.keys(BOB), range(8)).result(), cache.flush()  # blocks that a codec can shrink
    before = cache.list_chunks(tier="disk").counts
    (config := tmp_path / "c.json").write_text(json.dumps({"tiers": [disk | {"encryption_key_env": ["NEW", "OLD"]}]}))
    start()
    last_uses = [path.stat().st_mtime_ns for path in files()]
    assert "12 with an older encryption key" in run(config, "verify").output
    assert "12 encrypted again" in run(config, "verify", "--reencrypt").output
    assert [path.stat().st_mtime_ns for path in files()] == last_uses
    monkeypatch.delenv("OLD")
    engine = MockEngine(cache := start(disk | {"encryption_key_env": "NEW"}))
    assert (engine.load(ALICE), engine.models[0].prefetch(engine.keys(BOB)).tokens) == (64, 32)
    assert sorted(cache.list_chunks(tier="disk").counts, key=str) == sorted(before, key=str)
    assert len(rows(config)) == 2  # headers need no key
