"""The manual's examples run."""

import json
import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import kvplug
from kvplug import hookspecs
from kvplug.builtin.metrics.figures import Figures
from kvplug.cli import app
from kvplug.core import status
from kvplug.testing import MockEngine, MockRequest
from kvplug.testing.conformance import CodecSuite, EvictionPolicySuite, HasherSuite

DOCS = Path(__file__).parents[1] / "docs"


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


WHOLE_PROGRAMS = [
    *examples("api.md", "python"),
    *examples("connector.md", "python"),
    examples("plugins.md", "python")[-1],
]


@pytest.mark.parametrize("code", WHOLE_PROGRAMS, ids=len)
def test_examples_meet_their_own_assertions(code):
    assert "assert" in code
    exec(code, {})


def test_the_example_config_holds_the_defaults(tmp_path):
    (tmp_path / "kv.toml").write_text(examples("config.md", "toml")[0])
    config, defaults = kvplug.load_config(tmp_path / "kv.toml"), kvplug.Config()
    assert (config.chunk_tokens, config.hasher, config.eviction) == (
        defaults.chunk_tokens,
        defaults.hasher,
        defaults.eviction,
    )


def test_every_setting_and_every_tiers_option_is_explained():
    listing = (DOCS / "public-api.txt").read_text()
    tiers = re.findall(r"(?m)^tier (?!mock)(\w+)\((.*)\)", listing)
    pages = {"tiers.md" if tier == "cpu" else f"tiers/{tier}.md": re.sub("=[^,]*", "", own) for tier, own in tiers}
    settings = json.loads(CliRunner().invoke(app, ["config", "--json"]).stdout)["settings"]
    pages["config.md"] = ", ".join(name for name in settings if "[" not in name)
    named = [(page, name) for page, names in pages.items() for name in names.split(", ")]
    missing = [(page, name) for page, name in named if f"`{name}`" not in (DOCS / page).read_text()]
    assert (len(named) >= 70, missing) == (True, [])


def example_of(hook):
    return next(code for code in examples("plugins.md", "python") if f"def {hook}(" in code)


def offered(hook):
    exec(example_of(hook), module := {})
    (provider,) = module[hook]()
    return provider.create(None)


class TestTheExampleHasher(HasherSuite):
    hasher = pytest.fixture(lambda self: offered("kvplug_hashers"))


class TestTheExampleCodec(CodecSuite):
    codec = pytest.fixture(lambda self: offered("kvplug_codecs"))


class TestTheExamplePolicy(EvictionPolicySuite):
    policy = pytest.fixture(lambda self: offered("kvplug_eviction_policies"))


def test_every_hook_has_an_example():
    code = "".join(examples("plugins.md", "python") + examples("tutorial.md", "python"))
    assert set(re.findall(r"def (kvplug_\w+)", code)) == {
        name for name in vars(hookspecs) if name.startswith("kvplug_")
    }


def test_the_example_plugins_together(open_cache, install_plugin, tier, capsys):
    hooks = {"fifo": "eviction_policies", "sha3": "hashers", "deflate": "codecs", "acme": "engines", "watch": "events"}
    for name, hook in hooks.items():
        install_plugin(name, example_of(f"kvplug_{hook}"))
    install_plugin("admit", example_of("kvplug_store"), "Admit")
    assert CliRunner().invoke(app, ["launch-args", "acme"]).stdout == "--kv-cache kvplug\n"

    cache = open_cache(
        tiers=[{"type": "cpu", "size": "1MiB"}, {**tier.config, "codec": "deflate"}],
        eviction="fifo",
        hasher="sha3",
        plugins=[{"type": "admit", "least_tokens": 16, "most_tokens": 24}, "watch"],
    )
    engine, short, long = MockEngine(cache), MockRequest([1] * 8), MockRequest(range(32))
    assert (engine.save(short), engine.save(long)) == (0, 32)
    cache.flush()
    cache.clear(tier="cpu")
    assert (engine.load(short), engine.load(long)) == (0, 24)
    cache.flush()
    assert {"loaded Loaded(start=0, end=24)", "mock missed {'not_seen': 8}"} <= set(
        capsys.readouterr().out.splitlines()
    )


def test_the_example_of_billing_by_tenant(install_plugin, capsys):
    (code,) = [code for code in examples("plugins.md", "python") if "class Billing" in code]
    install_plugin("billing", code, "Billing")
    paying, requests = kvplug.tenant_label("a"), [MockRequest(range(16), salt=salt) for salt in ("a", "b")]
    plugins = [{"type": "billing", "paying_tenants": [paying]}]
    with kvplug.Cache({"tiers": [{"type": "cpu", "size": "1MiB"}], "chunk_tokens": 8, "plugins": plugins}) as cache:
        engine = MockEngine(cache)
        assert [*map(engine.save, requests)] == [*map(engine.load, requests)] == [16, 0]
    assert {f"{paying} hit 16 tokens", f"{kvplug.tenant_label('b')} hit 0 tokens"} <= set(
        capsys.readouterr().out.splitlines()
    )


def test_the_tests_that_the_manual_names_exist():
    files = [*DOCS.parent.glob("tests/**/test_*.py"), *DOCS.parent.glob("plugins/*/tests/**/test_*.py")]
    defined = {name for file in files for name in re.findall(r"def (test_\w+)", file.read_text())}
    named = set(re.findall(r"`(test_\w+)`", (DOCS / "development.md").read_text()))
    assert (len(named) >= 18, named - defined) == (True, set())


def test_the_functions_that_the_architecture_names_are_in_their_files():
    places = re.findall(r"\]\((\S+\.py)\): (`\w+`(?:, `\w+`)*)", (DOCS / "architecture.md").read_text())
    named = [(path, name) for path, names in places for name in re.findall(r"\w+", names)]
    missing = [(path, name) for path, name in named if f"def {name}(" not in (DOCS / path).read_text()]
    assert (len(named) >= 30, missing) == (True, [])


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in DOCS.parent / "README.md", *DOCS.rglob("*.md"), *DOCS.parent.glob("plugins/*/README.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)


def test_the_index_links_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+\.md)", (DOCS / "README.md").read_text()))
    assert linked | {"README.md"} == {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")}


def test_every_command_has_a_section_with_all_its_options():
    sections = dict(re.findall(r"(?ms)^## `kvplug (\S+)`$(.*?)(?=^## |\Z)", (DOCS / "commands.md").read_text()))
    commands = typer.main.get_command(app).commands
    assert sections.keys() == commands.keys()
    for name, command in commands.items():
        options = {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
        assert options - set(re.findall(r"`[^`]*?(--[\w-]+)", sections[name])) == set(), name


def test_every_field_of_the_status_and_every_cause_of_a_miss_is_explained():
    structs = [kind for kind in vars(status).values() if hasattr(kind, "__struct_fields__")]
    fields = {field for struct in structs for field in struct.__struct_fields__}
    assert "saved_prefill_seconds" in fields
    assert fields - set(re.findall(r"`(\w+)`", (DOCS / "status.md").read_text())) == set()
    table = (DOCS / "misses.md").read_text().partition("| Cause |")[2].partition("\n\n")[0]
    assert set(re.findall(r"(?m)^\| `(\w+)`", table)) == set(kvplug.CAUSES)


def test_the_metrics_and_alerts_in_the_manual_are_those_that_exist(open_cache):
    page, alerts = (DOCS / "metrics.md").read_text(), (DOCS.parent / "deploy/alerts.yaml").read_text()
    families = Figures(open_cache().status).collect()
    served = {family.name + "_total" * (family.type == "counter") for family in families}
    assert set(re.findall(r"(?m)^\| `(kvplug_\w+)`", page)) == {name for name in served if name.startswith("kvplug_")}
    assert re.findall(r"(?m)^\| `(KVPlug\w+)`", page) == re.findall(r"alert: (\w+)", alerts)
