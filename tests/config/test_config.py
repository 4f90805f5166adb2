"""No setting is ignored or misread."""

import enum
from pathlib import Path
from typing import Literal

import msgspec
import pytest

import kvplug
from kvplug.config import choices_of

FILES = {
    "toml": 'chunk_tokens = 64\n# größe\n[copy]\nthreads = 2\n[[tiers]]\ntype = "cpu"\nsize = "5 mb"\n',
    "yaml": "chunk_tokens: 64\n# größe\nplugins:\ncopy: {threads: 2}\ntiers:\n  - type: cpu\n    size: 5 mb\n",
    "JSON": '{"chunk_tokens": "64",\n"copy": {"threads": 2},\n"tiers": [{"type": "cpu", "size": 5e6}]}',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("suffix", FILES)
def test_files_as_people_save_them(tmp_path, monkeypatch, suffix, newline, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / f"kv.{suffix}").write_text(FILES[suffix], encoding, newline=newline)
    with kvplug.Cache(f"~/kv.{suffix}") as cache:
        assert (cache.config.chunk_tokens, cache.config.copy.threads) == (64, 2)
        assert cache.status().tiers[0].capacity_bytes == 5_000_000 // 4096 * 4096


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["5GB", "5 gb", "5G", " 5\u00a0GB ", "5000MB", 5e9, 5 * 10**9, "5_000_000_000", "5000000000 B"], 5 * 10**9),
        (["5GiB", "5 GiB", "5Gi", "5gib", "5120Mi", "5.0GiB"], 5 * 2**30),
        (["1.5KiB", "1536 bytes"], 1536),
        (["2.3GB"], 2_300_000_000),
    ],
)
def test_sizes_mean_what_they_say(texts, expected):
    assert [kvplug.Size.parse(text) for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize("text", ["", "GB", "5 GBs", "1,5GB", "-1GB", -1, "5i", 1.5, "1.5", True, None, float("inf")])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(kvplug.ConfigError, match=r"tiers\[0\]\.size: .* is not a size"):
        kvplug.Cache({"tiers": [{"type": "cpu", "size": text}]})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"chunk_token": 8}, "unknown key 'chunk_token'; the nearest is 'chunk_tokens'"),
        ({"source": "x"}, "unknown key 'source'"),
        ({5: 5}, "unknown key 5"),
        ({"copy": {"thread": 2}}, "copy: unknown key 'thread'; the nearest is 'threads'"),
        ({"tiers": [{"type": "cpu", "sise": "1GB"}]}, r"tiers\[0\]: unknown key 'sise'; the nearest is 'size'"),
        ({"tiers": [{"type": "CPU"}]}, r"tiers\[0\]: .*'CPU'.*the nearest is 'cpu'"),
        ({"tiers": [{"typ": "cpu"}]}, r"tiers\[0\]: unknown key 'typ'; the nearest is 'type'"),
        ({"tiers": [{"size": "1GB"}]}, r"tiers\[0\]: needs a `type`"),
        ({"tiers": [{"type": "cpu", "size": 8}]}, "8 bytes .* give a unit"),
        ({"tiers": {"type": "cpu"}}, "tiers: Expected `array`"),
        ({"tiers": ["lru"]}, "offers no tier"),
        ({"tiers": ["cpu", "cpu"]}, r"tiers\[1\]"),
        ({"hasher": "sha265"}, "hasher: .*the nearest is 'sha256'"),
        ({"eviction": "lur"}, "eviction: .*the nearest is 'lru'"),
        ({"eviction": {"type": "lru", "depth": 2}}, "eviction: unknown key 'depth'"),
        ({"plugins": ["lru"]}, "wraps and observes nothing"),
        ({"chunk_tokens": 0}, "chunk_tokens: Expected `int` >= 1"),
        ({"chunk_tokens": True}, "chunk_tokens"),
        ({"hold_seconds": float("nan")}, "hold_seconds"),
        (kvplug.Config(chunk_tokens=-1), "chunk_tokens"),
        (5, "a mapping, a path"),
    ],
    ids=str,
)
def test_a_wrong_setting_names_its_place(config, message):
    with pytest.raises(kvplug.ConfigError, match=message):
        kvplug.Cache(config)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"chunk_tokens = = 1", "line 1"),
        ("a.toml", b"\n# gr\xf6\xdfe", "line 2 is not UTF-8"),
        ("a.toml", b'[[tiers]]\ntype = "cpu"\nchunk_tokens = 8', r"tiers\[0\]: unknown key 'chunk_tokens'"),
        ("a.yaml", b"tiers:\n\t- cpu", "line 2"),
        ("a.yaml", b"hasher: sha256\nhasher: blake3", "'hasher' is given twice"),
        ("a.yaml", b"- cpu", "Expected `object`"),
        ("a.json", b'{"hasher": "a", "hasher": "b"}', "'hasher' is given twice"),
        ("a.json", b'{"hasher": "a",}', "line 1"),
        ("a.tml", b"", "the nearest is '.toml'"),
        ("a.toml", None, "No such file"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(kvplug.ConfigError, match=f"(?s){name}.*{message}"):
        kvplug.Cache(tmp_path / name)


def test_defaults_and_the_environment(tmp_path, monkeypatch):
    with kvplug.Cache() as cache:
        assert (cache.config.chunk_tokens, cache.config.hasher, cache.config.eviction) == (256, "sha256", "lru")
        assert [(tier.name, tier.capacity_bytes) for tier in cache.status().tiers] == [("cpu", 2**30)]
    (tmp_path / "kv.yml").write_text("chunk_tokens: 32")
    monkeypatch.setenv("KVPLUG_CONFIG", str(tmp_path / "kv.yml"))
    assert (kvplug.load_config().chunk_tokens, kvplug.load_config({}).chunk_tokens) == (32, 256)
    assert kvplug.load_config(kvplug.load_config()) == kvplug.load_config()


class Speed(enum.Enum):
    FAST = "fast"


class Options(msgspec.Struct):
    path: Path | None = None
    modes: tuple[Literal["direct", "buffered"], ...] = ()
    speed: Speed | None = None


def test_a_plugins_paths_are_resolved(tmp_path, monkeypatch):
    def path(config):
        return choices_of(kvplug.load_config(config), "tiers")[0].options(Options).path

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/kv")
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/kv.yaml").write_text("tiers: [{type: x, path: kv}]")
    assert path("etc/kv.yaml") == path(kvplug.load_config("etc/kv.yaml")) == tmp_path / "etc/kv"
    assert path({"tiers": [{"type": "x", "path": "kv"}]}) == tmp_path / "kv"
    assert path({"tiers": [{"type": "x", "path": Path("~/kv")}]}) == Path("/home/kv/kv")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            {"modes": ["direct", "bufered"]},
            r"tiers\[0\]\.modes\[1\]: unknown value 'bufered'; the nearest is 'buffered'",
        ),
        ({"speed": "fsat"}, r"tiers\[0\]\.speed: .*the nearest is 'fast'"),
        ({"path": ""}, r"tiers\[0\]\.path: '' is not a path"),
    ],
)
def test_a_plugins_values_are_checked(table, message):
    with pytest.raises(kvplug.ConfigError, match=message):
        choices_of(kvplug.load_config({"tiers": [{"type": "x", **table}]}), "tiers")[0].options(Options)
