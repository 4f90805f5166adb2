"""Finds plugins through their entry points. Listing them imports nothing."""

from collections import defaultdict
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from kvplug.config import Choice
from kvplug.core.errors import PluginError, suggestion
from kvplug.core.faults import starting
from kvplug.hookspecs import PLUGIN_API

GROUP = "kvplug"

# Only for advice in error messages: the project's own plugins, by kind.
_OWN = {
    "hasher": ("sha256", "blake3"),
    "codec": ("lz4", "none"),
    "eviction policy": ("lru", "reuse"),
    "plugin": ("metrics", "trace"),
    "tier": ("cpu", "disk", "gds", "valkey", "s3", "mooncake", "mock"),
    "engine": ("transformers", "vllm", "sglang", "trtllm"),
}
# Other names that people try for those plugins, and that a check of the spelling would not find.
_OTHER_NAMES = {
    **dict.fromkeys(["redis", "rediss", "resp", "elasticache"], "valkey"),
    **dict.fromkeys(["file", "fs", "filesystem", "local_disk", "nvme", "ssd", "nfs"], "disk"),
    **dict.fromkeys(["memory", "ram", "dram", "host", "local_cpu"], "cpu"),
    **dict.fromkeys(["aws", "minio"], "s3"),
    **dict.fromkeys(["cufile", "gpudirect"], "gds"),
    **dict.fromkeys(["naive", "raw"], "none"),
    "prometheus": "metrics",
}
_FOLDERS = {"tier": "storage_{}", "engine": "{}"}


class Installed:
    def __init__(self) -> None:
        self._points: dict[str, dict[str, EntryPoint]] = defaultdict(dict)
        for point in entry_points(group=GROUP):
            self._points[point.name][point.value] = point

    def entries(self) -> list[tuple[str, str, str]]:
        """Each entry point's name, and its distribution's name and version."""
        points = (point for same_name in self._points.values() for point in same_name.values())
        return sorted((p.name, p.dist.name if p.dist else p.value, p.dist.version if p.dist else "") for p in points)

    def is_taken(self, name: str) -> bool:
        return name in self._points or any(name in names for names in _OWN.values())

    def load(self, choice: Choice, kind: str) -> Any:
        point = self._point(choice, kind)
        what = f"plugin {choice.name!r} from {_distribution(point)}"
        with starting(f"{choice}: importing {what}", ". Reinstall it with what it needs, or take it out of the config"):
            plugin = point.load()
        if (version := getattr(plugin, "PLUGIN_API", PLUGIN_API)) != PLUGIN_API:
            raise PluginError(f"{choice}: {what} is for plugin API {version!r}, and this kvplug has API {PLUGIN_API}")
        return plugin

    def _point(self, choice: Choice, kind: str) -> EntryPoint:
        points = list(self._points.get(choice.name, {}).values())
        if len(points) > 1:
            rivals = " and ".join(sorted(map(_distribution, points)))
            raise PluginError(f"{choice}: {rivals} both offer {choice.name!r}; uninstall one")
        if points:
            return points[0]
        if choice.name in _OWN.get(kind, ()) and kind in _FOLDERS:
            folder = _FOLDERS[kind].format(choice.name)
            package = f"kvplug-{folder.replace('_', '-')}"
            advice = f"It is in {package}: in a checkout that has it, `pip install ./plugins/{folder}`"
        else:
            # Only an import would tell the kind of a third-party plugin, so all of them count as valid.
            strangers = self._points.keys() - {name for names in _OWN.values() for name in names}
            valid, ours = {*_OWN.get(kind, ()), *strangers}, _OTHER_NAMES.get(choice.name.lower())
            nearest = suggestion(ours if ours in valid else choice.name, valid)
            advice = f"Install the package with that entry point in the group {GROUP!r}. If it is misspelt, {nearest}"
        raise PluginError(f"{choice}: no {kind} named {choice.name!r} is installed. {advice}")


def _distribution(point: EntryPoint) -> str:
    return f"{point.dist.name} {point.dist.version}" if point.dist else point.value
