"""A wrong key leads to the right one, also when their spellings are far apart."""

import pytest

import kvplug
from kvplug.assembly import check_plugins
from kvplug.connector import inline_config

DISK = {"type": "disk", "path": "kv", "size": "1GB"}


@pytest.mark.parametrize(
    ("inline", "message"),
    [
        ({"tiers": ["redis"]}, "the nearest is 'valkey'"),
        ({"plugins": ["prometheus"]}, "the nearest is 'metrics'"),
        ({"tiers": [{**DISK, "expire_seconds": 5}]}, "set `max_age_seconds` at the config's top level"),
        ({"tiers": [{**DISK, "chunk_tokens": 5}]}, "set `chunk_tokens` at the config's top level"),
        ({"tiers": [{"type": "valkey", "url": "redis://host", "ttl": 5}]}, "the nearest is 'expire_seconds'"),
        ({"tiers": [{**DISK, "max_local_disk_size": 5}]}, "LMCache's.*the `size` of a `disk` entry"),
        ({"config": "kv.toml", "name": "prod"}, "unknown key 'name'; the nearest is 'model_name'"),
        ({"wxyz": 1}, r"unknown key 'wxyz'; none is near \(valid: .*size"),
        ({"lmcache.mp.port": 5555}, "LMCache's.*`server`"),
        (
            {"chunk_size": 1, "max_local_cpu_size": 5, "tail": True, "remote_url": "x", "pd_role": "sender"},
            "'chunk_size'; the nearest is 'chunk_tokens'.*"
            "LMCache's.*`chunk_tokens`.*`size`.*'tails'.*`valkey`.*--role.*--from-lmcache",
        ),
    ],
    ids=str,
)
def test_advice(inline, message):
    with pytest.raises(kvplug.ConfigError, match=f"(?s){message}"):
        check_plugins(inline_config(inline))
