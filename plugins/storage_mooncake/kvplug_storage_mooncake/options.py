"""The tier's settings."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

import kvplug

_RDMA_DEVICES = Path("/sys/class/infiniband")
_HOST = r"[A-Za-z0-9_.-]+"


class Options(msgspec.Struct, frozen=True):
    master: str
    prefix: str = "kvplug"
    protocol: Literal["tcp", "rdma"] = "tcp"
    rdma_devices: tuple[str, ...] = ()
    replicas: Annotated[int, Meta(ge=1, le=16)] = 1
    local_host: str | None = None
    metadata_server: Annotated[str, Meta(min_length=1)] = "P2PHANDSHAKE"
    # Mooncake's own timeouts are 30 s or more. Below that, the tier always gives up on a transfer before Mooncake does.
    timeout_seconds: Annotated[float, Meta(gt=0, le=25)] = 4.0
    python: Path | None = None
    master_http: str | None = None


def check(options: Options) -> None:
    """Raises ConfigError for what is wrong whether or not the store is up."""
    _check_address("master", options.master, "host:50051")
    if options.master_http is not None:
        _check_address("master_http", options.master_http, "host:9003")
    if options.local_host is not None and not re.fullmatch(_HOST, options.local_host):
        raise kvplug.ConfigError(f"local_host: give a name or an IPv4 address, not {options.local_host!r}")
    if not re.fullmatch(r"[A-Za-z0-9_.:/-]+", options.prefix):
        raise kvplug.ConfigError(f"prefix: use only letters, digits and _ . : / -, not {options.prefix!r}")
    if options.protocol == "rdma":
        _check_rdma_devices(options.rdma_devices)
    elif options.rdma_devices:
        raise kvplug.ConfigError('rdma_devices needs protocol = "rdma"')


def _check_address(option: str, address: str, example: str) -> None:
    match = re.fullmatch(rf"{_HOST}:([0-9]{{1,5}})", address)
    if not match or not 0 < int(match[1]) < 2**16:
        raise kvplug.ConfigError(f"{option}: write it as HOST:PORT, such as {example!r}, not {address!r}")


def _check_rdma_devices(wanted: tuple[str, ...]) -> None:
    present = sorted(path.name for path in _RDMA_DEVICES.glob("*"))
    if not present:
        raise kvplug.ConfigError(f"protocol is 'rdma', but {_RDMA_DEVICES} lists no RDMA device")
    for device in wanted:
        if device not in present:
            raise kvplug.ConfigError(f"rdma_devices: there is no {device!r} (this machine has {', '.join(present)})")
