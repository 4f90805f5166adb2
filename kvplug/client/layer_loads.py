"""A load that brings the layers in order, so that the engine can compute one while the next is on its way."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from kvplug._native import LayerProgress
from kvplug.client.copiers import Copier, Copy
from kvplug.client.interrupts import SafeFuture
from kvplug.client.paged import layer_order
from kvplug.client.results import Loaded
from kvplug.client.transfers import Retrieve
from kvplug.core.errors import InputError, suggestion
from kvplug.core.faults import Faults
from kvplug.core.keys import portable
from kvplug.core.threads import refuse_in_callback

# A wait in the extension cannot be interrupted, so it returns to Python this often.
_WAIT_SECONDS = 0.05


class _Group(NamedTuple):
    index_of: dict[str, int]
    copier: Copier
    progress: LayerProgress


class LayerFuture(SafeFuture[Loaded]):
    """The future of `Model.retrieve` with `by_layer=True`. It can also wait for a single layer."""

    def __init__(self, groups: Iterable[_Group], end: int, faults: Faults) -> None:
        super().__init__()
        self._groups, self._end, self._faults = list(groups), end, faults
        self.when_done(LayerFuture._end_waits)  # type: ignore[arg-type]

    def wait_layer(self, name: int | str) -> bool:
        """Wait for one layer's KV. Call this before the layer's blocks are read.

        On CUDA, the current stream waits for the copy, and this thread does not. Returns False if the load has ended
        incomplete. That can happen after earlier layers have returned True, so check `result` before trusting what was
        computed from them.
        """
        text = portable(str(name))
        if not (groups := [group for group in self._groups if text in group.index_of]):
            known = [layer for group in self._groups for layer in group.index_of]
            raise InputError(f"the KV has no layer {name!r}; {suggestion(text, known)}")
        if not self.done():
            refuse_in_callback()
            if all(self._wait_in_group(group, group.index_of[text]) for group in groups):
                return True
        self.wait()
        return not self.cancelled() and self.result().end == self._end

    def _wait_in_group(self, group: _Group, index: int) -> bool:
        """Waits for one layer of one group. Returns False if the load ended first, or is not copied by layer."""
        while group.progress.reached <= index:
            if group.progress.wait(index, _WAIT_SECONDS) and group.progress.reached <= index:
                return False
        with self._faults.contained("waiting for a layer"):
            group.copier.make_engine_wait(group.progress, index)
            return True
        return False

    def _end_waits(self) -> None:
        for group in self._groups:
            group.progress.end()


class RetrieveByLayer(Retrieve):
    is_urgent = True

    def new_future(self) -> LayerFuture:
        return LayerFuture(self._groups.values(), self._asked_end, self._owner.faults)

    @cached_property
    def _groups(self) -> dict[str, _Group]:
        groups = {}
        for name, memory in self._memory.items():
            order = layer_order(memory.kv)
            groups[name] = _Group(order.index_of, memory.copier, memory.copier.layer_progress(len(order.parts)))
        return groups

    def _copy_of(self, group: str, chunks: Iterable[int]) -> Copy:
        listed = list(chunks)
        copy = super()._copy_of(group, listed)
        # If the pool lacks a chunk, or a plugin has shortened the load, no layer is whole after this copy.
        is_whole = self.end == self._asked_end and len(listed) == len(self._blocks[group])
        return replace(copy, progress=self._groups[group].progress) if is_whole else copy
