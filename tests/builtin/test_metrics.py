"""The metrics port, a real Prometheus with the dashboard and the alert rules, and `status --watch`."""

import json
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import stores
import yaml
from prometheus_client.parser import text_string_to_metric_families

import kvplug
from kvplug.connector import Scheduler
from kvplug.testing import MockEngine, MockRequest, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
REQUEST = MockRequest(range(35), salt="secret-tenant")


def get(port, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def scrape(port):
    samples = (
        sample for family in text_string_to_metric_families(get(port, "/metrics")[1]) for sample in family.samples
    )
    return {
        " ".join([sample.name.removeprefix("kvplug_"), *sample.labels.values()]): sample.value for sample in samples
    }


@pytest.fixture
def port():
    return stores.free_port()


def test_the_figures_are_those_of_the_traffic(open_cache, tier, port):
    cache = open_cache(
        tiers=[{"type": "cpu", "size": 4 * 4096}, tier.config], plugins=[{"type": "metrics", "port": port}]
    )
    engine = MockEngine(cache)
    for request in REQUEST, MockRequest([7] * 16):
        engine.load(request)
        engine.save(request)
        cache.flush()
    assert engine.load(REQUEST) == 32
    with engine.models[0].lookup(engine.keys(REQUEST), end=8):
        cache.flush()
        found = scrape(port)
    expected = {
        "asked_tokens_total mock": 35 + 16 + 35 + 8,
        "loaded_tokens_total mock mock cpu": 16,
        "loaded_tokens_total mock mock mock": 16,
        "model_info mock mock": 1,
        "refused_clients_total": 0,
        "hit_tokens_total mock cpu": 16 + 8,
        "hit_tokens_total mock mock": 16,
        "missed_tokens_total not_seen mock": 48,
        "missed_tokens_total tail mock": 6,
        "missed_tokens_total damaged mock": 0,
        "lookup_seconds_count": 4,
        "transfer_bytes_sum write cpu": 6 * 4096,
        "transfer_bytes_sum write mock": 6 * 4096,
        "transfer_bytes_sum read mock": 2 * 4096,
        "transfer_bytes_sum read cpu": 4 * 4096,
        "transfer_bytes_bucket 16384.0 read cpu": 1,
        "tier_used_bytes cpu": 4 * 4096,
        "tier_evicted_chunks_total cpu": 4,
        "tier_up mock": 1,
        "holds": 1,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert "secret" not in get(port, "/metrics")[1]
    assert [get(port, path)[0] for path in ("/health", "/metrics?x=1", "/")] == [200, 200, 404]


def test_labels_are_bounded_and_the_port_is_on_loopback_until_the_cache_closes(port):
    config = {
        "chunk_tokens": 8,
        "tiers": [{"type": "cpu", "size": "1MiB"}],
        "plugins": [{"type": "metrics", "port": port}],
    }
    with kvplug.Cache(config) as cache:
        for number in range(40):
            MockEngine(cache, f'model "{number}"\n', blocks=16).load(REQUEST)
        cache.flush()
        asked = {name: value for name, value in scrape(port).items() if name.startswith("asked")}
        assert (len(asked), asked["asked_tokens_total other"]) == (33, 8 * 35)
        assert re.findall(f"(\\w+):{port:04X} 0+:0000 0A", Path("/proc/net/tcp").read_text()) == ["0100007F"]
        with pytest.raises(kvplug.ConfigError, match=f"cannot listen on 127.0.0.1 port {port}"):
            kvplug.Cache(config)
    assert get(port, "/health")[0] is None


def test_health_takes_the_path_of_requests(start_server, install_plugin, tmp_path, monkeypatch, port):
    source = f"""
        import os, time
        from kvplug.builtin.lru import LeastRecentlyUsed

        class Stuck(LeastRecentlyUsed):
            def expect(self, digests):
                while not os.path.exists("{tmp_path}/resume"):
                    time.sleep(0.01)

        @kvplug.hookimpl
        def kvplug_eviction_policies():
            yield kvplug.Provider("stuck", lambda _: Stuck())
        """
    install_plugin("stuck", source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    server = start_server(eviction="stuck", plugins=[{"type": "metrics", "port": port}])
    with kvplug.Cache(server.config) as cache:
        wait_until(lambda: get(port, "/health") == (200, "ok\n"))
        MockEngine(cache).load(REQUEST)
        assert get(port, "/health") == (503, "the server does not answer requests\n")
        (tmp_path / "resume").touch()
        assert get(port, "/health")[0] == 200


def test_a_successor_gets_the_port_while_the_old_server_finishes_its_writes(start_server, tier, port):
    server = start_server(below=[tier], plugins=[{"type": "metrics", "port": port}], backing={"call_seconds": 60})
    tier.misbehave(write="hang")
    with kvplug.Cache(server.config) as cache:
        MockEngine(cache).save(REQUEST)
    (old := server.process).terminate()
    wait_until(lambda: get(port, "/health")[0] is None)
    server.start()
    wait_until(lambda: get(port, "/health")[0] == 200)
    assert old.poll() is None
    tier.misbehave()
    assert old.wait() == 0


def test_prometheus_evaluates_every_panel_and_fires_every_alert(start_server, tier, tmp_path, port):
    server = start_server(size=4 * 4096, below=[tier], plugins=[{"type": "metrics", "port": port}])
    scraping = {"job_name": "kvplug", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    intervals = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    config = {"global": intervals, "rule_files": [str(DEPLOY / "alerts.yaml")], "scrape_configs": [scraping]}
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    web = stores.free_port()
    flags = (
        f"--config.file=prometheus.yaml --storage.tsdb.path=data --web.listen-address=127.0.0.1:{web} --log.level=error"
    )

    def ask(path, **query):
        code, text = get(web, f"/api/v1/{path}?{urllib.parse.urlencode(query)}")
        assert code in (200, 503, None), text
        return json.loads(text)["data"] if code == 200 else {}

    def alerting():
        rules = [rule for group in ask("rules").get("groups", ()) for rule in group["rules"]]
        assert all(rule["health"] != "err" for rule in rules)
        return {rule["name"] for rule in rules if rule["state"] != "inactive"}

    def has_data(expression):
        query = expression.replace("$instance", ".*").replace("$__rate_interval", "1m")
        return any(series["value"][1] != "NaN" for series in ask("query", query=query)["result"])

    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    alerts = {rule["alert"] for rule in yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]}
    not_provoked = {"KVPlugDown", "KVPlugRefusingClients", "KVPlugNoClients", "KVPlugEngineErrors"}
    with (
        subprocess.Popen(
            [stores.program("prometheus", "`apt-get install prometheus` installs it"), *flags.split()], cwd=tmp_path
        ) as prometheus,
        kvplug.Cache(server.config) as cache,
    ):
        try:
            engine, seen = MockEngine(cache), set()
            engine.load(REQUEST)
            wait_until(lambda: ask("query", query="count_over_time(kvplug_asked_tokens_total[1m]) > 1").get("result"))
            assert not alerting()

            MockEngine(cache, "half", ranks=[kvplug.Rank(tp_size=2)])
            (timed := Scheduler(engine.models[0])).record_prefill(100, 1)
            timed.count_load("a request", {"cpu": 8})
            engine.save(REQUEST)
            cache.flush()
            cache.clear(tier="cpu")
            tier.misbehave(read="lie", write="raise")
            engine.load(REQUEST)

            def in_trouble():
                engine.save(too_long := MockRequest([7] * 80))
                engine.load(too_long)
                seen.update(alerting())
                return seen == alerts - not_provoked and all(map(has_data, queries))

            wait_until(in_trouble)
            server.stop(signal.SIGKILL)
            wait_until(lambda: "KVPlugDown" in alerting())
        finally:
            prometheus.kill()


@pytest.mark.parametrize("as_json", [False, True])
def test_watch_shows_the_causes_as_they_change_and_outlives_the_server(start_server, as_json):
    server = start_server()
    command = [sys.executable, "-u", "-m", "kvplug.cli", "status", "--watch", "--address", server.address]
    with (
        kvplug.Cache(server.config) as cache,
        subprocess.Popen(command + ["--json"] * as_json, stdout=subprocess.PIPE, text=True) as watch,
    ):
        try:
            assert any(re.search(r'(not seen before\W+|not_seen":)0\W', line) for line in watch.stdout)
            MockEngine(cache).load(REQUEST)
            assert any(re.search(r'(not seen before\W+|not_seen":)32\W', line) for line in watch.stdout)
            server.stop()
            assert any("no server is running" in line for line in watch.stdout)
        finally:
            watch.kill()


@pytest.mark.parametrize(
    ("alert", "series", "healthy", "in_trouble"),
    [
        ("KVPlugRefusingClients", "kvplug_refused_clients_total", "3+0x40", "0+1x40"),
        ("KVPlugNoClients", "kvplug_clients", "2+0x40", "0+0x40"),
        ("KVPlugEngineErrors", "vllm:kvplug_errors_total", "3+0x40", "0+1x40"),
    ],
)
def test_the_alerts_about_engines_fire_only_in_trouble(tmp_path, alert, series, healthy, in_trouble):
    values = {"well": healthy, "ill": in_trouble}
    firing = {"labels": '{instance="ill"}', "value": 1}
    query = f'count by (instance) (ALERTS{{alertname="{alert}", alertstate="firing"}})'
    case = {
        "interval": "1m",
        "input_series": [{"series": f'{series}{{instance="{name}"}}', "values": it} for name, it in values.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "39m", "exp_samples": [firing]}],
    }
    (file := tmp_path / "case.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": [case]})
    )
    promtool = stores.program("promtool", "`apt-get install prometheus` installs it")
    result = subprocess.run([promtool, "test", "rules", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
