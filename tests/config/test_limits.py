"""A config that is too large or too deep is refused before it can fill memory."""

import pytest

import kvplug


def bomb(first, template):
    levels = (f"a{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))
    return "\n".join([f"a0: &a0 {first}", *levels])


FILES = {
    "aliases.yaml": (bomb("[x]", "[{}]"), "10,000 keys and values"),
    "merges.yaml": (bomb("{x: y}", "{{<<: [{}]}}"), "10,000 keys and values"),
    "itself.yaml": ("tiers: &a [*a]", "32 levels"),
    "text.yaml": (f"a: &a {'x' * 60_000}\nb: [{'*a,' * 20}]", "characters in all"),
    "base60.yaml": ("a: 1" + ":1" * 400_000, "65,536 characters"),
    "deep.yaml": ("[" * 100_000, "32 levels"),
    "deep.json": ("[" * 40 + "]" * 40, "32 levels"),
    "deeper.json": ("[" * 500_000, "32 levels"),
    "deep.toml": ("a = " + "[" * 100_000, "32 levels"),
    "dots.toml": ("a." * 20_000 + "a = 1", "32 levels"),
    "table.toml": ("[" + "'a' . " * 100_000 + "a]", "32 levels"),
    "inline.toml": ("a = {" + '"\\"".' * 100_000 + "a = 1}", "32 levels"),
    "digits.toml": ("size = " + "9" * 400, "100 digits"),
    "size.toml": (f'size = "{"9" * 400}GiB"', "30 digits"),
    "long.toml": ("#" * 2**20 + "\n", "limit of 1 MiB"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit(file, name):
    text, message = FILES[name]
    with pytest.raises(kvplug.ConfigError, match=f"{name}.*{message}") as refusal:
        kvplug.Cache(file(text, name))
    assert len(str(refusal.value)) < 500


def test_a_file_without_an_end():
    with pytest.raises(kvplug.ConfigError, match="limit of 1 MiB"):
        kvplug.load_config("/dev/zero")


def test_a_mapping_that_contains_itself():
    tiers = []
    tiers.append(tiers)
    for config in {"tiers": tiers}, kvplug.Config(tiers=tiers):
        with pytest.raises(kvplug.ConfigError, match="32 levels"):
            kvplug.load_config(config)


def test_ordinary_aliases_and_dots_are_read(file):
    found = kvplug.load_config(file("tiers: [&disk {type: disk, path: a}, {<<: *disk, path: b}]"))
    assert found.tiers[1] == {"type": "disk", "path": "b"}
    assert kvplug.load_config(file(f'copy.threads = 2\nrevision = "{"a." * 99}"', "kv.toml")).copy.threads == 2
