"""What was really loaded, the names that engines serve models under, and how both are shown."""

import io
import logging
import os

import pytest
import torch
from prometheus_client import generate_latest
from rich.console import Console

import kvplug
from kvplug.builtin.metrics.figures import Figures
from kvplug.cli.status_view import view
from kvplug.connector import Report, Scheduler, Worker, log_start, log_through
from kvplug.testing import MockEngine, MockRequest, wait_until

REQUEST = MockRequest(range(35))


@pytest.fixture
def cache(open_cache, tmp_path):
    return open_cache(tiers=[{"type": "cpu", "size": "1MiB"}, {"type": "disk", "path": str(tmp_path), "size": "8MiB"}])


def shown(cache):
    Console(file=(out := io.StringIO()), width=200).print(view(cache.status()))
    return out.getvalue()


def metrics(cache):
    return generate_latest(Figures(cache.status)).decode()


def with_second_half_on_disk(cache, engine):
    engine.save(REQUEST)
    cache.flush()
    cache.clear(tier="cpu")
    engine.save(REQUEST, end=16)


def test_only_what_is_retrieved_counts_and_once_for_all_ranks(cache):
    engine = MockEngine(cache, tp_size=2)
    with_second_half_on_disk(cache, engine)
    assert engine.load(REQUEST) == 32
    engine.models[0].lookup(engine.keys(REQUEST)).release()
    counters = cache.status().counters
    assert (counters.hit_tokens, counters.loaded_tokens, counters.untimed_tokens) == (64, 32, 32)
    assert (counters.loaded_tokens_by_tier, counters.saved_prefill_seconds) == ({"cpu": 16, "disk": 16}, None)
    text = shown(cache)
    assert text.startswith("Loaded: 32 tokens (16 from cpu, 16 from disk).\nPrefill saved: unknown")
    assert "Found but not loaded: 32 tokens" in text


def test_get_counts_what_arrives_of_one_group(cache):
    kv = {name: kvplug.PagedKV([torch.ones(4, 8, 16)], block_size=8) for name in ("first", "second")}
    model = cache.register("m", revision="1", kv=kv)
    for group in kv:
        model.put(["a"], [0], group=group).result()
    cache.flush()
    cache.clear(tier="cpu")
    model.put(["c"], [1], group="first").result()
    assert model.get(["a", "b", "c"], [0, 1, 2], group="first").result() == [True, False, True]
    assert model.get(["a"], [0], group="second").result() == [True]
    assert model.get(["a"], [0], group="first", counted=False).result() == [True]
    assert cache.status().counters.loaded_tokens_by_tier == {"disk": 8, "cpu": 8}


@pytest.mark.parametrize("is_complete", [True, False])
def test_the_connector_counts_a_load_that_every_rank_has_completed(cache, is_complete):
    engine = MockEngine(cache, tp_size=2, served_name="prod")
    with_second_half_on_disk(cache, engine)
    scheduler, workers = Scheduler(engine.models[0]), [Worker(model) for model in engine.models]
    scheduler.begin("r", engine.keys(REQUEST), 35)
    wait_until(lambda: scheduler.step() and scheduler.match("r", 0) is not None)
    # The slower prefill shared its steps with other requests.
    scheduler.record_prefill(100, 25)
    scheduler.record_prefill(100, 80)
    with engine.blocks_for(REQUEST) as blocks:
        job = scheduler.claim("r", blocks, 32)
        step = scheduler.step()
        for worker in workers:
            worker.start_loads(step)
            worker.wait()
    scheduler.update(Report.of(workers[0].poll()))
    assert cache.status().counters.loaded_tokens == 0
    scheduler.update(Report.of(workers[1].poll()) if is_complete else Report(((job.id, 8),)))

    counters, expected = cache.status().counters, {"cpu": 16, "disk": 16} if is_complete else {}
    assert scheduler.loaded_by_tier("r") == counters.loaded_tokens_by_tier == expected
    assert counters.saved_prefill_seconds == (8 if is_complete else None)
    assert ("Prefill saved: about 8.0 s." in shown(cache)) == is_complete
    series = 'kvplug_loaded_tokens_total{model="mock",model_name="prod",tier="disk"}'
    assert f"{series} {expected.get('disk', 0)}.0" in metrics(cache)
    assert ('seconds_total{model="mock",model_name="prod"} 8.0' in metrics(cache)) == is_complete


def test_replicas_are_told_apart_and_share_kv_whatever_they_are_served_as(cache):
    first, second = (MockEngine(cache, instance=name, served_name=f"as-{name}") for name in ("one", "two"))
    first.save(REQUEST)
    assert second.load(REQUEST) == 32
    rows = [(model.served_name, model.instance, model.processes) for model in cache.status().models]
    assert rows == [("as-one", "one", [os.getpid()]), ("as-two", "two", [os.getpid()])]
    assert [(loads.served_name, loads.tokens_by_tier) for loads in cache.status().loads] == [("as-two", {"cpu": 32})]
    assert f"2. as-two: two; process {os.getpid()}; 1 of 1 ranks\n   stored as mock" in shown(cache)
    assert "Engines: 2." in shown(cache)


def test_a_served_name_stands_for_every_model_that_has_had_it(cache):
    names = {"/v1": "prod", "/v2": "prod", "/v3": "canary"}
    engines = [MockEngine(cache, name, served_name=served) for name, served in names.items()]
    for engine in engines:
        engine.save(REQUEST)
    cache.flush()
    engines[0].models[0].close()
    assert {count.model for count in cache.list_chunks(model="prod").counts} == {"/v1", "/v2"}
    assert cache.clear(model="", dry_run=True).chunks == 0
    for dry_run in True, False:
        cleared = cache.clear(model="prod", dry_run=dry_run)
        assert [(tier.tier, tier.chunks) for tier in cleared.tiers] == [("cpu", 8), ("disk", 8)]
        assert cleared.models == ["/v1", "/v2"]
    assert {count.model for count in cache.list_chunks().counts} == {"/v3"}


def test_names_stay_text(cache):
    odd = "[bold]:smile:\x1b[2J\0\u202e\x9b"
    for name in odd, kvplug.printable(odd):
        engine = MockEngine(cache, name, revision=odd, engine=odd, served_name=odd, instance=odd, set_apart=odd)
        engine.save(REQUEST)
        engine.load(REQUEST)
    for text in shown(cache), metrics(cache):
        assert text.replace("\n", "").isprintable()
        assert "[bold]:smile:" in text
    series = [line.rpartition(" ")[0] for line in metrics(cache).splitlines() if line.startswith("kvplug")]
    assert len(series) == len(set(series))


def test_settings_that_are_nested_too_deeply_are_bad_input(cache):
    settings = {}
    for _ in range(200_000):
        settings = {"in": settings}
    with pytest.raises(kvplug.InputError, match="nested too deeply"):
        MockEngine(cache, settings=settings)


def test_the_first_line_says_how_many_tokens_the_pool_holds(cache, caplog):
    engine = MockEngine(cache, "a\nb", tp_size=2, blocks=1024)
    with caplog.at_level(logging.INFO, "kvplug"):
        log_start(cache, engine.models[:1], "r1")
    tokens = engine.save(MockRequest(range(8)))
    tokens *= cache.status().tiers[0].capacity_bytes // cache.status().tiers[0].used_bytes
    assert caplog.messages[-1].startswith(f"kvplug {kvplug.__version__} (")
    assert caplog.messages[-1].endswith(
        f"pool 1 MiB (about {tokens:,} tokens); tiers cpu, disk (8 MiB); no server; model a\\nb, revision r1"
    )


def test_the_first_line_names_a_server_that_is_away(tmp_path_factory, caplog):
    address = f"ipc://{tmp_path_factory.mktemp('s')}/s"
    config = {"server": address, "require_server": False, "connect_seconds": 0}
    with kvplug.Cache(config) as cache, caplog.at_level(logging.INFO, "kvplug"):
        log_start(cache, MockEngine(cache).models, "r1")
    assert f"is waiting for its server at {address}" in caplog.text


def test_messages_go_once_through_the_engines_logger(monkeypatch):
    own, engines, root, out = logging.getLogger("kvplug"), logging.getLogger("engine"), logging.root, io.StringIO()
    for logger, handlers in (own, []), (engines, [logging.StreamHandler(out)]), (root, [logging.StreamHandler(out)]):
        monkeypatch.setattr(logger, "handlers", handlers)
    for logger, name, value in (own, "propagate", True), (own, "level", 0), (engines, "propagate", False):
        monkeypatch.setattr(logger, name, value)
    log_through("engine", names_level=True)
    log_through("engine")
    engines.setLevel(logging.WARNING)
    own.info("too quiet")
    own.warning("%d%% full", 99)
    own.warning("kvplug stays off")
    assert out.getvalue() == "WARNING kvplug: 99% full\nWARNING kvplug stays off\n"
