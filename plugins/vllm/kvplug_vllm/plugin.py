"""The entry point for kvplug's command line."""

import json
from pathlib import Path

import kvplug

PLUGIN_API = 1

TESTED_VERSIONS = ("0.32", "0.33", "0.34", "0.35", "0.36")
SCHEDULER_CLASS = "kvplug_vllm.Scheduler"


def _launch_args(config: Path | None) -> list[str]:
    transfer = {"kv_connector": "KVPlugConnector", "kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
    extra = {"kv_connector_extra_config": {"config": str(config)}} if config else {}
    return ["--kv-transfer-config", json.dumps({**transfer, **extra}), "--scheduler-cls", SCHEDULER_CLASS]


@kvplug.hookimpl
def kvplug_engines() -> list[kvplug.Provider[kvplug.Engine]]:
    engine = kvplug.Engine(launch_args=_launch_args, distribution="vllm", tested_versions=TESTED_VERSIONS)
    return [kvplug.Provider("vllm", lambda _: engine)]
