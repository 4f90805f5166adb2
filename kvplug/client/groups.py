"""Reads the `kv` argument, which is one group or several, each with memory or with only a layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from kvplug.client.copiers import Copier
from kvplug.client.paged import PagedKV
from kvplug.core.errors import LayoutError
from kvplug.core.keys import portable
from kvplug.core.layout import Layout

if TYPE_CHECKING:
    import torch

KV: TypeAlias = PagedKV | Layout | Mapping[str, PagedKV | Layout]

DEFAULT_GROUP = "kv"


@dataclass(frozen=True)
class GroupMemory:
    """One group's memory, and the copier for its device."""

    kv: PagedKV
    copier: Copier
    fence: Any = None
    """Set if the copy will be started by another thread than the one that computed the blocks."""


def layouts_of(kv: KV) -> dict[str, Layout]:
    return {name: group if isinstance(group, Layout) else group.layout for name, group in _by_name(kv).items()}


def memory_of(kv: KV, copier: "Callable[[torch.device], Copier]") -> dict[str, GroupMemory]:
    """Returns a `GroupMemory` for each group that has memory, and leaves out those with only a layout."""
    return {
        name: GroupMemory(group, copier(group.device))
        for name, group in _by_name(kv).items()
        if isinstance(group, PagedKV) and group.device.type != "meta"
    }


def _by_name(kv: KV) -> Mapping[str, PagedKV | Layout]:
    groups = kv if isinstance(kv, Mapping) else {DEFAULT_GROUP: kv}
    for name, group in groups.items():
        if not isinstance(name, str) or portable(name) != name:
            raise LayoutError(f"a group's name must be text, not {name!r}")
        if not isinstance(group, PagedKV | Layout):
            raise LayoutError(
                f"kv must be a kvplug.PagedKV or Layout, or a mapping of them, not {type(group).__name__}"
            )
    return groups
