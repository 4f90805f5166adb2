"""What an operator asks of vLLM's real scheduler: what was loaded, retaining a prefix, and erasing a tenant."""

import os

import pytest

import kvplug
from kvplug.client.paths import Moved, PoolPath
from kvplug.testing import ServerProcess, wait_until
from kvplug_vllm import releases

PROMPT = list(range(100, 700))


def options(**given):
    return {"params": {"kvplug": given}}


def reply(engine):
    return engine.replies[max(engine.replies, key=lambda name: int(name[1:]))]


def retained_chunks(cache):
    pool = cache.status().tiers[0]
    return pool.retained_bytes * pool.chunks // (pool.used_bytes or 1)


@pytest.mark.ci
def test_only_what_kvplug_loaded_is_counted_and_reported(standin, closing, tmp_path, caplog):
    caplog.set_level("INFO", "kvplug")
    tiers = [{"type": "cpu", "size": "64MiB"}, {"type": "disk", "path": str(tmp_path), "size": "64MiB"}]
    server = closing(ServerProcess({"tiers": tiers}))
    cache, engine = (
        closing(kvplug.Cache(server.config)),
        standin(server.config | {"tails": True}, served_model_name="prod"),
    )
    (line,) = (message for message in caplog.messages if " is on: " in message)
    assert f"pool 64 MiB (about 524,288 tokens); tiers cpu, disk (64 MiB); server at {cache.address}; model " in line
    (model,) = cache.status().models
    assert (model.served_name, model.processes) == ("prod", [os.getpid()])

    engine.ask(PROMPT)
    assert reply(engine) is None
    engine.add(PROMPT, **options(report=True))  # vLLM's own cache has it
    engine.run()
    assert reply(engine) == {"kvplug": {"loaded_tokens": 0, "loaded_tokens_by_tier": {}}}

    cache.flush()
    cache.clear(tier="cpu")
    engine.ask(PROMPT[:257])
    assert engine.ask(PROMPT, **options(report=True)) == 592
    assert reply(engine) == {"kvplug": {"loaded_tokens": 592, "loaded_tokens_by_tier": {"cpu": 256, "disk": 336}}}
    wait_until(lambda: cache.status().counters.loaded_tokens_by_tier == {"cpu": 256, "disk": 592})
    counters = cache.status().counters
    assert (counters.loaded_tokens, counters.untimed_tokens) == (engine.count("loaded_tokens"), 0)
    assert counters.saved_prefill_seconds > 0
    assert cache.clear(model="prod").models == [model.name]


def test_a_failed_load_is_not_counted(standin, cache, monkeypatch):
    engine = standin()
    engine.ask(PROMPT)
    monkeypatch.setattr(PoolPath, "load", lambda *_: Moved({}))
    assert engine.ask(PROMPT, **options(report=True)) == 0
    assert (reply(engine)["kvplug"]["loaded_tokens"], cache.status().counters.loaded_tokens) == (0, 0)
    assert engine.count("failed_loads") == 1


def test_retain_seconds_keeps_a_prompt_until_its_own_tenant_releases_it(standin, cache):
    engine = standin()
    engine.ask(PROMPT, cache_salt="a", **options(retain_seconds=600))
    wait_until(lambda: retained_chunks(cache) == 2)
    engine.ask(PROMPT, cache_salt="b", **options(retain_seconds=0))
    engine.ask(PROMPT[::-1], cache_salt="a", **options(retain_seconds=600))
    wait_until(lambda: retained_chunks(cache) == 4)
    engine.ask(PROMPT, cache_salt="a", **options(retain_seconds=0))
    wait_until(lambda: retained_chunks(cache) == 2)
    engine.ask(PROMPT, **options(retain_seconds=-1))
    assert "retain_seconds" in reply(engine)["kvplug"]["not_cached"]


@pytest.mark.skipif(releases.RELEASE < 35, reason="it has no kv_hints")
def test_hints_retain_and_release(standin, cache):
    from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

    def ask(prompt, salt, action, **payload):
        actions = [KvHintAction("1", action, "1.0", payload)]
        engine.ask(prompt, cache_salt=salt, kv_hints=KvHintsEnvelope("0.1", f"{salt} {action}", actions))

    engine = standin()
    ask(PROMPT, "a", "cpu.retain", lease_id="doc", ttl_s=600)
    wait_until(lambda: retained_chunks(cache) == 2)
    ask([1, 2, 3], "b", "cpu.release", lease_id="doc")
    ask(PROMPT[::-1], "a", "cpu.retain", ttl_s=600)  # with no lease, so it is ignored
    ask(PROMPT[:300], "c", "cpu.retain", lease_id="doc")
    wait_until(lambda: retained_chunks(cache) == 3)
    ask([1, 2, 3], "a", "cpu.release", lease_id="doc")
    wait_until(lambda: retained_chunks(cache) == 1)


def test_erasing_a_tenant_takes_its_chunks_and_tails_even_if_retained(standin, cache):
    engine = standin({"tails": True})
    for salt in "ab":
        engine.ask(PROMPT, cache_salt=salt, **options(retain_seconds=600))
    cleared = cache.clear(tenant="a")
    assert (cleared.chunks, cleared.unlabelled_may_remain) == (2 + 5, False)
    assert {count.tenant for count in cache.list_chunks().counts} == {kvplug.tenant_label("b")}
    assert [engine.ask(PROMPT, cache_salt=salt) for salt in "ab"] == [0, 592]
