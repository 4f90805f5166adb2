"""The tier's settings, and the server that they name. No error here repeats a URL, which may hold a password."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeAlias
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec
from msgspec import Meta

import kvplug

Address: TypeAlias = tuple[str, int]

_SCHEMES = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}


class Options(msgspec.Struct, frozen=True):
    url: str | Annotated[list[str], Meta(min_length=1)]
    prefix: Annotated[str, Meta(pattern="^[^{}]*$")] = "kvplug:"
    expire_seconds: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    cluster: bool | None = None
    username_env: str | None = None
    password_env: str | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    timeout_seconds: Annotated[float, Meta(ge=0.001, le=3600)] = 4.0

    def __repr__(self) -> str:
        return "Options(...)"


@dataclass(frozen=True)
class Target:
    nodes: list[Address]
    database: int
    username: str | None
    password: str | None = field(repr=False)
    uses_tls: bool

    def __str__(self) -> str:
        return ", ".join(f"{host}:{port}" for host, port in self.nodes)

    @classmethod
    def of(cls, options: Options) -> "Target":
        urls = [_split(url) for url in ([options.url] if isinstance(options.url, str) else options.url)]
        first = urls[0]
        if any(_SCHEMES[url.scheme] != _SCHEMES[first.scheme] for url in urls):
            raise kvplug.ConfigError("url: all nodes must use TLS, or none")
        if any(
            url.password not in (None, first.password) or url.path.strip("/") not in ("", first.path.strip("/"))
            for url in urls
        ):
            raise kvplug.ConfigError("url: the first gives the credentials and the database, and the others differ")
        files = [path for path in (options.ca_file, options.cert_file, options.key_file) if path]
        if files and not _SCHEMES[first.scheme]:
            raise kvplug.ConfigError("certificates are for TLS, so the url must begin with rediss://")
        if bool(options.cert_file) != bool(options.key_file):
            raise kvplug.ConfigError("cert_file and key_file go together")
        for path in files:
            read_file(path)  # a missing one is an error also while the store is down
        return cls(
            nodes=[(url.hostname or "", url.port or 6379) for url in urls],
            database=int(first.path.strip("/") or 0),
            username=_credential(options.username_env, first.username, "VALKEY_USERNAME"),
            password=_credential(options.password_env, first.password, "VALKEY_PASSWORD"),
            uses_tls=_SCHEMES[first.scheme],
        )


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise kvplug.ConfigError(f"cannot read {error.filename}: {error.strerror}") from None


def _split(text: str) -> SplitResult:
    try:
        url = urlsplit(text)
        is_plain = re.fullmatch(r"/?\d*/?", url.path) and not (url.query or url.fragment)
        if url.scheme in _SCHEMES and url.hostname and url.port != 0 and is_plain:
            return url
    except ValueError:
        pass
    raise kvplug.ConfigError(
        "url: write it as redis://HOST[:PORT][/DATABASE], or rediss:// for TLS. Percent-encode a password in it"
    )


def _credential(variable: str | None, in_url: str | None, default_variable: str) -> str | None:
    if variable is None:
        return unquote(in_url) if in_url else os.environ.get(default_variable) or None
    if not os.environ.get(variable):
        # The message leaves out the variable's name, in case the password itself was given as the name.
        raise kvplug.ConfigError(f"the variable that {default_variable[7:].lower()}_env names is not set")
    return os.environ[variable]
