"""The entry point for kvplug's command line."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import kvplug

PLUGIN_API = 1

TESTED_VERSIONS = ("0.32", "0.33", "0.34", "0.35", "0.36")
SCHEDULER_CLASS = "kvplug_vllm.Scheduler"

_RECOMPUTE = {"kv_load_failure_policy": "recompute"}
# For each kind of engine, NIXL's role and kvplug's. A decoder gets its KV from NIXL, so kvplug only saves there.
_ROLES = {"prefill": ("kv_producer", "kv_both"), "decode": ("kv_consumer", "kv_producer")}


def _launch_args(config: Path | None) -> list[str]:
    return _flags(_connector(config, "kv_both"))


def _launch_args_beside_nixl(nixl_role: str, own_role: str, config: Path | None) -> list[str]:
    # A MultiConnector loads from the first connector that offers tokens.
    connectors = [{"kv_connector": "NixlConnector", "kv_role": nixl_role, **_RECOMPUTE}, _connector(config, own_role)]
    both = {"kv_connector": "MultiConnector", "kv_role": "kv_both", **_RECOMPUTE}
    return _flags({**both, "kv_connector_extra_config": {"connectors": connectors}})


def _connector(config: Path | None, role: str) -> dict[str, Any]:
    extra = {"kv_connector_extra_config": {"config": str(config)}} if config else {}
    return {"kv_connector": "KVPlugConnector", "kv_role": role, **_RECOMPUTE, **extra}


def _flags(transfer: dict[str, Any]) -> list[str]:
    return ["--scheduler-cls", SCHEDULER_CLASS, "--kv-transfer-config", json.dumps(transfer)]


@kvplug.hookimpl
def kvplug_engines() -> list[kvplug.Provider[kvplug.Engine]]:
    engine = kvplug.Engine(
        launch_args=_launch_args,
        launch_args_by_role={name: partial(_launch_args_beside_nixl, *roles) for name, roles in _ROLES.items()},
        distribution="vllm",
        tested_versions=TESTED_VERSIONS,
    )
    return [kvplug.Provider("vllm", lambda _: engine)]
