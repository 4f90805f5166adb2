"""Which bytes of a block belong to which layer, so that a load can bring them in the engine's order."""

from collections.abc import Sequence
from typing import NamedTuple

from kvplug.client.regions import Run


class LayerOrder(NamedTuple):
    parts: list[list[tuple[int, int, int]]]
    """For each layer in turn, its parts of a block: a region's index, an offset in that region, and a length."""
    index_of: dict[str, int]
    """Maps a layer's name to the index of the last entry of `parts` that the layer needs."""


class RunOwners(NamedTuple):
    """What a `PagedKV` was told about its layers. Here a source is one of the tensors or regions that it was given."""

    runs: Sequence[Sequence[Run]]
    """Each source's runs, before adjacent runs were merged."""
    joined: Sequence[Sequence[int]]
    """For each merged region, the runs in it, numbered across all sources."""
    names: Sequence[str | None]
    """Each source's name: its key in a mapping, or its region's `layer`."""
    layers: Sequence[str]

    def order(self) -> LayerOrder:
        has_layer_each = len(self.layers) == len(self.runs)
        owners = self.layers if has_layer_each and all(name is None for name in self.names) else self.names
        # A source without a name may belong to any layer, so it is loaded with the first layer.
        index_of = {name: index for index, name in enumerate(dict.fromkeys(o for o in owners if o is not None))}
        indices = [0 if owner is None else index_of[owner] for owner in owners]
        last = max(indices)
        if has_layer_each:
            for layer, index in zip(self.layers, indices, strict=True):
                index_of[layer] = max(index, index_of.get(layer, 0))
        # A layer whose sources are unknown waits for the whole load. A guess could let the engine read it too early.
        index_of = dict.fromkeys(self.layers, last) | index_of

        parts: list[list[tuple[int, int, int]]] = [[] for _ in range(last + 1)]
        runs = [(index, run.length) for index, own in zip(indices, self.runs, strict=True) for run in own]
        for region, members in enumerate(self.joined):
            offset = 0
            for index, length in (runs[member] for member in members):
                parts[index].append((region, offset, length))
                offset += length
        return LayerOrder(parts, index_of)
