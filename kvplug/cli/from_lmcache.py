"""Translates an LMCache config file."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import SplitResult, parse_qs, urlsplit

import msgspec

from kvplug.config import Config, load_config
from kvplug.config.files import read_settings
from kvplug.config.lmcache_keys import NO_EQUIVALENT, equivalent_of
from kvplug.core.errors import ConfigError

T = TypeVar("T")

_GiB: Any = Annotated[float, msgspec.Meta(ge=0, le=2**30)]
_LMCACHES_POOL_GIB = 5.0
_UNLIMITED_FOLDER_GIB = 100.0
_VALKEY_SCHEMES = ("redis", "rediss", "valkey", "valkeys", "resp")
_AWS_HOST = re.compile(r"(.+)\.s3(?:express-[a-z0-9-]+)?(?:\.([a-z0-9-]+))?\.amazonaws\.com")


class Translation(msgspec.Struct):
    config: dict[str, Any] = {}
    not_translated: dict[str, str] = {}
    """The LMCache keys that were left out, each with advice.

    Their values are not shown, since one may be a password.
    """
    notes: list[str] = []


def translate(path: Path) -> Translation:
    settings = read_settings(path)
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: an LMCache config is a table of keys, not {type(settings).__name__}")
    if not any(equivalent_of(str(key)) for key in settings):
        raise ConfigError(f"{path} has none of LMCache's keys")
    translation = _Translator(path, settings).run()
    load_config(Config(**translation.config, source=path))
    return translation


class _Translator:
    """Each step removes the keys that it translates, so that those left over can be listed."""

    def __init__(self, path: Path, settings: dict[Any, Any]) -> None:
        self._path, self._result = path, Translation()
        self._left = {str(key): value for key, value in settings.items()}
        extra = self._take("extra_config", dict) or {}
        self._left |= {f"extra_config.{key}": value for key, value in extra.items()}

    def run(self) -> Translation:
        self._simple_keys()
        self._result.config["tiers"] = [self._pool(), *self._folders(), *self._remote()]
        for key, value in self._left.items():
            if value is not None and value is not False:  # nothing is lost with a feature that is off
                advice = equivalent_of(key) or NO_EQUIVALENT
                self._result.not_translated.setdefault(key, advice)
        return self._result

    def _take(self, key: str, kind: type[T]) -> T | None:
        if (value := self._left.pop(key, None)) in (None, ""):
            return None
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{self._path}: {key}: {error}") from None

    def _simple_keys(self) -> None:
        lookup_ms, call_seconds = self._take("lookup_timeout_ms", float), self._take("blocking_timeout_secs", float)
        found = {
            "chunk_tokens": self._take("chunk_size", int),
            "tails": self._take("save_unfull_chunk", bool),
            "lookup_seconds": lookup_ms and lookup_ms / 1000,
            "hold_seconds": self._take("pin_timeout_sec", float),
            "backing": None if call_seconds is None else {"call_seconds": call_seconds},
            "plugins": [{"type": "metrics"}] if self._take("internal_api_server_enabled", bool) else None,
        }
        self._result.config |= {key: value for key, value in found.items() if value is not None}
        # These values ask for what kvplug does by default.
        for key, pattern in {
            "cache_policy": "lru",
            "remote_serde": "naive",
            "pre_caching_hash_algorithm": "builtin|sha256.*",
            "enable_async_loading": "true",
            "save_decode_cache": "true",
        }.items():
            if re.fullmatch(pattern, str(self._left.get(key)), re.IGNORECASE):
                del self._left[key]
        if self._take("save_decode_cache", bool) is False:
            self._result.not_translated["save_decode_cache"] = "generated tokens are always saved"

    def _pool(self) -> dict[str, Any]:
        if self._take("local_cpu", bool) is False:
            self._result.not_translated["local_cpu"] = "the pool is always on, since other tiers are written from it"
        pool: dict[str, Any] = {
            "type": "cpu",
            "size": _size(self._take("max_local_cpu_size", _GiB) or _LMCACHES_POOL_GIB),
        }
        if self._take("enable_lazy_memory_allocator", bool):
            pool["prefault"] = False
        self._result.notes.append("LMCache's sizes are for each worker, and kvplug's for all: multiply by the ranks.")
        return pool

    def _folders(self) -> list[dict[str, Any]]:
        tiers = []
        disk, gib = self._take("local_disk", str), self._take("max_local_disk_size", _GiB)
        if disk and gib:
            tiers.append({"type": "disk", "path": self._folder("local_disk", disk), "size": _size(gib)})
        elif disk:
            self._result.not_translated["local_disk"] = "it is off in LMCache too, without max_local_disk_size"
        if gds := self._take("gds_path", str):
            tiers.append({"type": "gds", "path": self._folder("gds_path", gds), "size": _size(_UNLIMITED_FOLDER_GIB)})
            if self._take("use_gds", bool) is False:
                tiers[-1]["cufile"] = "never"
            self._result.notes.append("gds_path has no size in LMCache: set the `size` of the `gds` tier.")
        return tiers

    def _folder(self, key: str, text: str) -> str:
        first, *others = (part.strip().removeprefix("file://") for part in text.split(","))
        if others:
            self._result.notes.append(f"{key} names several folders, and only the first is used: a tier has one.")
        if not first.startswith(("/", "~", "$")):
            self._result.notes.append(f"{key} is relative, and in kvplug starts from the config file's folder.")
        return first or "."

    def _remote(self) -> list[dict[str, Any]]:
        if (text := self._take("remote_url", str)) is None:
            return []
        try:
            url = urlsplit(text)
        except ValueError:
            raise ConfigError(f"{self._path}: remote_url: it is not a URL") from None
        if url.scheme == "fs" and url.path:
            self._result.notes.append("An fs:// store has no size in LMCache: set the `size` of its `disk` tier.")
            return [{"type": "disk", "path": url.path, "size": _size(_UNLIMITED_FOLDER_GIB)}]
        if url.scheme in _VALKEY_SCHEMES and url.netloc:
            tier = self._valkey(url, text)
        elif url.scheme == "s3" and url.netloc:
            tier = self._s3(url)
        elif url.scheme == "mooncakestore":
            tier = self._mooncake(url)
        else:
            self._result.not_translated["remote_url"] = f"no tier for this scheme; use {equivalent_of('remote_url')}"
            return []
        return [{key: value for key, value in tier.items() if value}]

    def _valkey(self, url: SplitResult, text: str) -> dict[str, Any]:
        credentials = [self._left.pop(f"extra_config.valkey_{key}", None) for key in ("username", "password")]
        if "@" in text or any(credentials):
            self._result.notes.append("The store's credentials are left out: set VALKEY_USERNAME and VALKEY_PASSWORD.")
        scheme = "rediss" if url.scheme in ("rediss", "valkeys") else "redis"
        addresses = text.partition("://")[2].rpartition("@")[2].partition("?")[0]
        urls = [f"{scheme}://{address.strip().rpartition('://')[2]}" for address in addresses.split(",")]
        if database := self._take("extra_config.valkey_database", int):
            urls[0] = f"{scheme}://{urls[0].split('/')[2]}/{database}"
        is_cluster = self._take("extra_config.valkey_mode", str) == "cluster"
        return {"type": "valkey", "url": urls if len(urls) > 1 else urls[0], "cluster": is_cluster}

    def _s3(self, url: SplitResult) -> dict[str, Any]:
        host = url.netloc.rpartition("@")[2]
        aws = _AWS_HOST.fullmatch(host)
        if not aws and re.search("[.:]", host):
            self._result.notes.append("If remote_url's host is not a bucket on AWS, set the `bucket` and `endpoint`.")
        credentials = [
            self._left.pop(f"extra_config.aws_{key}", None) for key in ("access_key_id", "secret_access_key")
        ]
        if any(credentials):
            self._result.notes.append("The keys for S3 are left out: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        return {
            "type": "s3",
            "bucket": aws[1] if aws else host.partition(":")[0],
            "prefix": url.path.strip("/"),
            "region": self._take("extra_config.s3_region", str) or (aws and aws[2]),
        }

    def _mooncake(self, url: SplitResult) -> dict[str, Any]:
        devices = self._take("extra_config.device_name", str) or ",".join(parse_qs(url.query).get("device", []))
        protocol = self._take("extra_config.protocol", str)
        return {
            "type": "mooncake",
            "master": self._take("extra_config.master_server_address", str) or url.netloc.rpartition("@")[2],
            "metadata_server": self._take("extra_config.metadata_server", str),
            "local_host": self._take("extra_config.local_hostname", str),
            "protocol": protocol,
            "rdma_devices": re.findall(r"[^,\s]+", devices) if protocol == "rdma" else None,
        }


def _size(gib: float) -> str:
    """LMCache's sizes are bare numbers of GiB."""
    return f"{gib:.6f}".rstrip("0").rstrip(".") + "GiB"
