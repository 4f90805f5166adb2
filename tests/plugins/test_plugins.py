"""Plugins, installed as real distributions with entry points."""

import sys

import pytest

import kvplug
from kvplug import hookspecs
from kvplug.plugins import discovery
from kvplug.testing import MockEngine, MockGroup, MockRequest

REQUEST = MockRequest(range(32))
OBSERVER = """
    seen = []
    @kvplug.hookimpl
    def kvplug_events(events):
        seen.extend(events)
"""


def test_every_hook_states_its_contract():
    hooks = {name.removeprefix("kvplug_"): f for name, f in vars(hookspecs).items() if name.startswith("kvplug_")}
    assert " ".join(sorted(hooks)) == "codecs engines events eviction_policies hashers lookup retrieve store tiers"
    assert all(hook.__doc__ for hook in hooks.values())


def test_only_what_the_config_names_is_imported(open_cache, install_plugin):
    install_plugin("broken", "raise ImportError")
    module = install_plugin("watch", OBSERVER)
    open_cache()
    assert module not in sys.modules
    open_cache(plugins=["watch"])
    assert module in sys.modules


def test_a_missing_plugin_says_what_to_install(monkeypatch):
    with pytest.raises(kvplug.PluginError, match="Install the package with that entry point"):
        kvplug.Cache({"tiers": ["tape"]})
    monkeypatch.setitem(sys.modules, "blake3", None)
    with pytest.raises(kvplug.PluginError, match=r"kvplug\[blake3\]"):
        kvplug.Cache({"hasher": "blake3"})
    installed = [point for point in discovery.entry_points(group="kvplug") if point.name != "disk"]
    monkeypatch.setattr(discovery, "entry_points", lambda group: installed)
    with pytest.raises(kvplug.PluginError, match=r"kvplug-storage-disk.*pip install \./plugins/storage_disk"):
        kvplug.Cache({"tiers": [{"type": "disk", "path": "kv"}]})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_library", "from acme_bad_0 1.0 failed: .*no_such_library.*Reinstall"),
        ("PLUGIN_API = 99", "plugin API 99"),
        ("@kvplug.hookimpl\ndef kvplug_stroe(request): ...", "kvplug_stroe is no hook; the nearest is 'kvplug_store'"),
        ("@kvplug.hookimpl\ndef kvplug_store(tokens): ...", "tokens"),
        ("@kvplug.hookimpl\ndef kvplug_store(request=None): ...", "default"),
        ("@kvplug.hookimpl\ndef kvplug_store(request): yield", "wrapper=True"),
        ("@kvplug.hookimpl(trylast=True)\ndef kvplug_store(request): ...", "place in line"),
        ("@kvplug.hookimpl\nasync def kvplug_store(request): ...", "async"),
    ],
)
def test_a_broken_plugin_stops_the_start(install_plugin, source, message):
    install_plugin("bad", source)
    with pytest.raises(kvplug.PluginError, match=f"(?s){message}"):
        kvplug.Cache({"plugins": ["bad"]})


def test_a_name_clash_names_both(install_plugin):
    install_plugin("lru", "")
    with pytest.raises(kvplug.PluginError, match=r"acme_lru_0 1\.0 and kvplug .* both offer 'lru'"):
        kvplug.Cache()


@pytest.mark.parametrize(
    ("create", "message"),
    [("lambda _: bytes", "32 bytes"), ("lambda _: 5", "no hasher"), ("lambda _: 1 / 0", "ZeroDivision")],
)
def test_a_provider_must_make_what_it_offers(install_plugin, create, message):
    install_plugin("odd", f"@kvplug.hookimpl\ndef kvplug_hashers(): yield kvplug.Provider('odd', {create})")
    with pytest.raises(kvplug.PluginError, match=message):
        kvplug.Cache({"hasher": "odd"})


TRACER = """
    import builtins
    class Tracer:
        class Options(msgspec.Struct):
            label: str
        def __init__(self, options):
            self.label = options.label
        @kvplug.hookimpl(wrapper=True)
        def kvplug_store(self, request):
            builtins.trace.append(f"{self.label} {request.model} {request.start}-{request.end}")
            future = yield
            builtins.trace.append(f"{self.label} saw {future.result().tokens}")
            return future
        def close(self):
            builtins.trace.append(f"{self.label} closed")
"""


def test_wrappers_get_options_run_in_the_configs_order_and_are_closed(install_plugin, monkeypatch):
    trace = []
    monkeypatch.setattr("builtins.trace", trace, raising=False)
    install_plugin("a", TRACER, "Tracer")
    install_plugin("b", TRACER, "Tracer")
    plugins = [{"type": "b", "label": "outer"}, {"type": "a", "label": "inner"}]
    with kvplug.Cache({"chunk_tokens": 8, "plugins": plugins}) as cache:
        MockEngine(cache).save(REQUEST)
    assert trace == [
        "outer mock 0-32",
        "inner mock 0-32",
        "inner saw 32",
        "outer saw 32",
        "outer closed",
        "inner closed",
    ]

    trace.clear()
    with pytest.raises(kvplug.PluginError):
        kvplug.Cache({"plugins": plugins, "tiers": ["tape"]})
    assert trace == ["outer closed", "inner closed"]
    with pytest.raises(kvplug.ConfigError, match="the nearest is 'label'"):
        kvplug.Cache({"plugins": [{"type": "a", "lable": ""}]})
    with pytest.raises(kvplug.ConfigError, match="listed twice"):
        kvplug.Cache({"plugins": plugins * 2})


@pytest.mark.parametrize("groups", [[MockGroup()], [MockGroup(), MockGroup("state", recurrent=True)]])
@pytest.mark.parametrize("hook", ["store", "lookup", "retrieve"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [("request.shorten(23)", 16), ("request.shorten(999)", 32), ("request.veto()", 0), ("return 32", 0), ("1 / 0", 0)],
)
def test_a_plugin_can_shorten_or_veto_but_not_invent(open_cache, install_plugin, groups, hook, body, expected):
    install_plugin("gate", f"@kvplug.hookimpl\ndef kvplug_{hook}(request): {body}")
    engine = MockEngine(open_cache(plugins=["gate"], faults=not body.startswith("request")), groups=groups)
    assert engine.save(REQUEST) == (expected if hook == "store" else 32)
    with engine.blocks_for(REQUEST) as blocks, engine.models[0].lookup(engine.keys(REQUEST)) as hit:
        assert engine.models[0].retrieve(hit, blocks).result().tokens == expected
        engine.check(REQUEST, blocks, kvplug.Rank(), 0, expected)


@pytest.mark.parametrize("hook", ["store", "lookup", "retrieve"])
def test_a_wrapper_that_fails_afterwards_orphans_nothing(open_cache, install_plugin, hook):
    install_plugin("late", f"@kvplug.hookimpl(wrapper=True)\ndef kvplug_{hook}(request):\n  yield\n  1 / 0")
    engine = MockEngine(open_cache(plugins=["late"], faults=True))
    assert engine.save(REQUEST) == engine.load(REQUEST) == 32


def test_observers_see_events_in_order_whatever_the_others_do(open_cache, install_plugin):
    install_plugin("raises", "@kvplug.hookimpl\ndef kvplug_events(events): 1 / 0")
    module = install_plugin("watch", OBSERVER)
    cache = open_cache(size=2 * 4096, plugins=["raises", "watch"], faults=True)
    engine, first, second = MockEngine(cache), MockRequest(range(16)), MockRequest([7] * 8)
    engine.save(first)
    engine.save(second)
    engine.load(first)
    cache.flush()
    old, new = ([bytes(key) for key in engine.models[0].chunk_keys(engine.keys(r))] for r in (first, second))
    started, *events = sys.modules[module].seen
    assert started.status().tiers[0].chunks == 2
    copies = [(event.operation, event.bytes) for event in events if isinstance(event, kvplug.Transferred)]
    assert copies == [("write", 8192), ("write", 4096), ("read", 4096)]
    *changes, looked_up = [event for event in events if not isinstance(event, kvplug.Transferred)]
    assert (looked_up.hit_tokens, looked_up.missed_tokens, looked_up.keys) == ({"cpu": 8}, {"evicted": 8}, old)
    assert changes == [
        kvplug.ChunksStored("cpu", old),
        kvplug.ChunksRemoved("cpu", old[1:]),
        kvplug.ChunksStored("cpu", new),
    ]


def test_a_stuck_observer_delays_no_request(open_cache, install_plugin, monkeypatch):
    monkeypatch.setattr("kvplug.core.observe.delivery._MAX_WAITING", 5)
    source = "import threading\nresume = threading.Event()\n@kvplug.hookimpl\ndef kvplug_events(events): resume.wait()"
    module = install_plugin("stuck", source)
    cache = open_cache(plugins=["stuck"])
    resume = sys.modules[module].resume
    engine = MockEngine(cache)
    engine.save(REQUEST)
    assert [engine.load(REQUEST) for _ in range(20)] == [32] * 20
    assert cache.status().counters.dropped_events >= 10
    resume.set()


def test_choosing_a_provider_activates_no_wrapper(open_cache, install_plugin):
    install_plugin(
        "mine", POLICY.format("self.keys") + "    @kvplug.hookimpl\n    def kvplug_store(request): request.veto()"
    )
    assert MockEngine(open_cache(eviction="mine")).save(REQUEST) == 32


POLICY = """
    class Policy(kvplug.EvictionPolicy):
        keys = []
        def touch(self, keys): self.keys += [key for key in keys if key not in self.keys]
        def discard(self, key): self.keys.remove(key)
        def victims(self): return {}
    @kvplug.hookimpl
    def kvplug_eviction_policies():
        return [kvplug.Provider("mine", lambda _: Policy())]
"""


@pytest.mark.parametrize(
    ("victims", "expected"),
    [
        ("reversed(self.keys)", [8, 0, 8]),
        ("iter(lambda: b'junk', 0)", [0, 8, 8]),
        ("[]", [0, 8, 8]),
        ("1 / 0", [0, 8, 8]),
    ],
)
def test_a_strangers_policy_chooses_but_cannot_wedge_the_pool(open_cache, install_plugin, victims, expected):
    install_plugin("mine", POLICY.format(victims))
    engine = MockEngine(open_cache(size=2 * 4096, eviction="mine", faults=victims == "1 / 0"))
    requests = [MockRequest([name] * 8) for name in range(3)]
    assert [engine.save(request) for request in requests] == [8, 8, 8]
    assert [engine.load(request) for request in requests] == expected
