"""The manual's examples run."""

import re
from pathlib import Path

import pytest

import kvplug
from kvplug.testing import MockEngine, MockRequest

DOCS = Path(__file__).parents[1] / "docs"


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("code", [*examples("api.md", "python"), examples("plugins.md", "python")[-1]], ids=len)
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


def test_the_example_plugins(open_cache, install_plugin):
    fifo, admit, _ = examples("plugins.md", "python")
    install_plugin("fifo", fifo)
    install_plugin("admit", admit, "Admit")
    engine = MockEngine(open_cache(size=4 * 4096, eviction="fifo", plugins=[{"type": "admit", "least_tokens": 16}]))
    assert [engine.save(MockRequest([n] * length)) for n, length in ((0, 8), (1, 16), (2, 16), (1, 16), (3, 16))] == [
        0,
        16,
        16,
        16,
        16,
    ]
    assert [engine.load(MockRequest([n] * 16)) for n in (1, 2, 3)] == [0, 16, 16]
