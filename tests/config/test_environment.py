"""Settings from KVPLUG_ variables, and `size`."""

import msgspec
import pytest

import kvplug
from kvplug.assembly import check_plugins
from kvplug.config import choices_of
from kvplug.config.schema import Settings
from kvplug.connector import inline_config

TWO_DISKS = "tiers: [cpu, {type: disk, path: a, size: 1GB}, {type: disk, path: b, size: 2GB}]"


def test_every_key_has_a_variable(env):
    defaults = msgspec.to_builtins(Settings(), enc_hook=int)
    flat = {key: value for key, value in defaults.items() if not isinstance(value, dict | list)}
    flat |= {f"{table}.{key}": value for table in ("copy", "backing") for key, value in defaults[table].items()}
    names = {key: f"KVPLUG_{key.replace('.', '_').upper()}" for key in flat}
    env(**{names[key]: 1 if value is None else value for key, value in flat.items()})
    assert kvplug.load_config().variables == names


def test_values_get_their_types(env):
    env(KVPLUG_CHUNK_TOKENS="64\n", KVPLUG_TAILS="True", KVPLUG_REVISION=7, KVPLUG_SERVER_GROUP=1000, KVPLUG_SERVER="")
    env(KVPLUG_SEGMENT_MARKER="[1]", KVPLUG_COPY='{"threads": 2}', KVPLUG_COPY__KERNEL_BELOW="1KiB")
    env(KVPLUG_LOG_LEVEL="DEBUG")
    found = kvplug.load_config()
    assert (found.chunk_tokens, found.tails, found.revision, found.server_group) == (64, True, "7", 1000)
    assert (found.segment_marker, found.server, found.log_level) == ("[1]", None, "debug")
    assert found.copy == kvplug.CopyConfig(threads=2, kernel_below=1024)


def test_inline_wins_over_a_variable_which_wins_over_the_file(env, file, caplog):
    path = file("chunk_tokens: 1\nrevision: file\nmodel_name: file\nbacking: {threads: 1, write_queue: 1}")
    env(KVPLUG_CHUNK_TOKENS=2, KVPLUG_REVISION="variable", KVPLUG_BACKING_THREADS=2)
    for _ in range(2):
        found = inline_config({"config": str(path), "revision": "inline"})
    assert (found.chunk_tokens, found.revision, found.model_name) == (2, "inline", "file")
    assert (found.backing.threads, found.backing.write_queue) == (2, 1)
    assert caplog.text.count("KVPLUG_REVISION is not used") == 1
    found = kvplug.load_config({"chunk_tokens": 3})
    assert (found.chunk_tokens, found.revision) == (3, "variable")


@pytest.mark.parametrize(
    ("variables", "tiers"),
    [
        ({"TIERS": '[{"type": "cpu", "size": 5}]'}, [{"type": "cpu", "size": 5}]),
        ({"TIERS": "cpu, disk", "TIERS_DISK_PATH": "/kv"}, ["cpu", {"type": "disk", "path": "/kv"}]),
        ({"TIERS_0_TYPE": "x", "TIERS_0_A": "[::1]:5", "TIERS_0_B": "[1]"}, [{"type": "x", "a": "[::1]:5", "b": [1]}]),
        ({"TIERS_CPU_PREFAULT": "false"}, [{"type": "cpu", "prefault": "false"}]),
        ({"SIZE": "2GiB", "TIERS": "disk"}, [{"type": "cpu", "size": "2GiB"}, "disk"]),
    ],
)
def test_tiers_without_a_file(env, variables, tiers):
    env(**{f"KVPLUG_{name}": value for name, value in variables.items()})
    assert kvplug.load_config().tiers == tiers


def test_one_option_of_a_tier_in_a_file(env, file):
    env(KVPLUG_TIERS_0_SIZE="3GB", KVPLUG_TIERS_DISK_PATH="c", KVPLUG_TIERS_DISK_2_SIZE="4GB")
    assert [choice.table for choice in choices_of(kvplug.load_config(file(TWO_DISKS)), "tiers")] == [
        {"size": "3GB"},
        {"path": "c", "size": "1GB"},
        {"path": "b", "size": "4GB"},
    ]


def test_other_variables_with_the_prefix_change_nothing(env, file, caplog):
    path = file("plugins: [metrics]\nmodel_name: ${KVPLUG_MODEL}")
    env(KVPLUG_MODEL="m")
    before = kvplug.load_config(path)
    env(KVPLUG_CONFIG=path, KVPLUG_CUDA="ON", KVPLUG_WERROR=1, KVPLUG_ENGINES="/e", KVPLUG_TRACE="t", KVPLUG_KEY="k")
    for service in "KVPLUG", "KVPLUG_SERVER", "KVPLUG_PLUGINS_METRICS", "KVPLUG_EVICTION":
        links = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": 9400, "SERVICE_PORT_METRICS": 9400}
        links |= {"PORT": "tcp://10.0.0.1:9400", "PORT_9400_TCP": "tcp://10.0.0.1:9400", "PORT_9400_TCP_PORT": 9400}
        env(**{f"{service}_{name}": value for name, value in links.items()})
    assert (kvplug.load_config(), caplog.text) == (before, "")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("KVPLUG_CHUNK_TOKEN", "KVPLUG_CHUNK_TOKENS"),
        ("KVPLUG_CHUNK_SIZE", "KVPLUG_CHUNK_TOKENS"),
        ("kvplug_server", "KVPLUG_SERVER"),
        ("KV_PLUG_SERVER", "KVPLUG_SERVER"),
        ("KVPLUG_CONFIG_FILE", "KVPLUG_CONFIG?"),
        ("KVPLUG_POOL_SIZE", "KVPLUG_SIZE"),
        ("KVPLUG_EVICTION_POLICY", "KVPLUG_EVICTION?"),
        ("KVPLUG_BACKING_THREAD", "KVPLUG_BACKING_THREADS"),
        ("KVPLUG_DISK_PATH", "KVPLUG_TIERS_DISK_PATH"),
        ("KVPLUG_TIER_DSIK_PATH", "KVPLUG_TIERS_DISK_PATH"),
        ("KVPLUG_TIERS_DISK_PTH", "KVPLUG_TIERS_DISK_PATH"),
        ("KVPLUG_TIERS_S3_BUCKET", "list it in KVPLUG_TIERS"),
        ("KVPLUG_MAX_LOCAL_CPU_SIZE", "`size`"),
    ],
)
def test_a_near_miss_gets_a_warning(env, file, caplog, name, advice):
    env(**{name: 5})
    check_plugins(kvplug.load_config(file(TWO_DISKS)))
    assert f"{name} sets nothing" in caplog.text
    assert advice in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KVPLUG_CHUNK_TOKENS", "many"),
        ("KVPLUG_COPY_THREADS", 0),
        ("KVPLUG_TIERS", "[cpu"),
        ("KVPLUG_TIERS", "[" * 5000),
        ("KVPLUG_TIERS", "cpuu"),
        ("KVPLUG_TIERS_DISK_SIZE", "much"),
        ("KVPLUG_SIZE", "much"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_value_names_its_variable(env, file, name, value):
    env(**{name: value})
    with pytest.raises(kvplug.ConfigError, match=f"^{name}: "):
        check_plugins(kvplug.load_config(file(TWO_DISKS)))


def test_a_loaded_config_is_final_also_for_a_private_server(env, file):
    env(NAME="${OTHER}", KVPLUG_SIZE="1MiB")
    config = kvplug.load_config(file("model_name: ${NAME} $${ESCAPED}"))
    env(KVPLUG_SIZE="2MiB", KVPLUG_CHUNK_TOKENS=8)
    assert (config.model_name, kvplug.load_config(config)) == ("${OTHER} ${ESCAPED}", config)
    with kvplug.Cache(config, private_server=str(config.source)) as cache:
        assert (cache.status().tiers[0].capacity_bytes, cache.config.chunk_tokens) == (2**20, 256)


def test_size_sets_the_pool(env, file):
    with kvplug.Cache(inline_config({"size": "1MiB"})) as cache:
        assert cache.status().tiers[0].capacity_bytes == 2**20
    path = file("size: 1GiB\n" + TWO_DISKS)
    assert kvplug.load_config(path).tiers[0] == {"type": "cpu", "size": "1GiB"}
    env(KVPLUG_TIERS_CPU_SIZE="2GiB", KVPLUG_CONFIG=path)
    assert kvplug.load_config(path).tiers[0]["size"] == "2GiB"
    for inline in {"size": "3GiB"}, {"size": "3GiB", "config": str(path)}:
        pool, *disks = inline_config(inline).tiers
        assert (pool["size"], len(disks)) == ("3GiB", 2)
    with pytest.raises(kvplug.ConfigError, match="size is given twice"):
        kvplug.load_config({"size": "1GiB", "tiers": [{"type": "cpu", "size": "2GiB"}]})
