"""The entry point for kvplug's command line."""

import json
from pathlib import Path

import kvplug

PLUGIN_API = 1

TESTED_VERSIONS = ("0.5.23", "1.0.1")

BACKEND = {"backend_name": "kvplug", "module_path": "kvplug_sglang", "class_name": "KVPlugStorage", "interface_v1": 1}
"""SGLang's own keys in the backend's extra config."""


def _launch_args(config: Path | None) -> list[str]:
    extra = {**BACKEND, "config": str(config)} if config else BACKEND
    flags = "--page-size 64 --enable-hierarchical-cache --hicache-host-memory-mode buffer_only"
    flags += " --hicache-storage-backend dynamic --hicache-storage-backend-extra-config"
    return [*flags.split(), json.dumps(extra)]


@kvplug.hookimpl
def kvplug_engines() -> list[kvplug.Provider[kvplug.Engine]]:
    engine = kvplug.Engine(launch_args=_launch_args, distribution="sglang", tested_versions=TESTED_VERSIONS)
    return [kvplug.Provider("sglang", lambda _: engine)]
