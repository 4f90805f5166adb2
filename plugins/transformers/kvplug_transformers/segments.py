"""Documents that are reused at any position of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import kvplug
from kvplug.segments import Piece, Rotation, SegmentStore, find_rotations, part_to_load, probe_starts
from kvplug_transformers import gaps
from kvplug_transformers.tensors import CacheShape, by_token

_PROBE_RUN = 8
# For a model whose config gives no limit.
_PROBE_POSITIONS = 32768


class Segments:
    """One model's segments. Raises LayoutError if its KV cannot be moved to another position."""

    def __init__(self, model: Any, registered: kvplug.Model, shape: CacheShape, recomputed: int) -> None:
        self.model, self.recomputed = model, recomputed
        self.rotations = _checked_rotations(model, shape)
        self.fills_at_once = gaps.can_fill_at_once(model, shape)
        self.store = SegmentStore(registered, shape.heads_and_sizes, shape.dtype)


class PromptSegments:
    """The segments of one call of `generate`."""

    def __init__(
        self,
        shared: Segments,
        input_ids: torch.Tensor,
        segments: Sequence[range],
        salt: str | None,
        tags: Mapping[str, str] | None,
    ) -> None:
        self._shared, self._store, self._input_ids = shared, shared.store, input_ids
        self._keys = {
            segment: shared.store.keys(input_ids[0, segment.start : segment.stop], salt=salt, tags=tags)
            for segment in segments
            if len(segment) > shared.recomputed
        }
        self._cached: dict[range, int] = {}
        self.loaded: list[range] = []
        """The ranges of tokens that were loaded from segments, and so are approximate."""

    def extend(self, state: Any, rows: int) -> None:
        """Extends `state` from its exact prefix to the last cached segment's end, and computes the gaps."""
        prefix, tokens = state.get_seq_length(), self._input_ids.shape[1]
        # Nothing is loaded of a segment within the prefix, so its lookup need not wait for the backing tiers.
        lookups = {
            segment: self._store.model.lookup_async(keys, seconds=0 if segment.stop <= prefix else None)
            for segment, keys in self._keys.items()
        }
        try:
            pieces = {}
            for segment, lookup in lookups.items():
                cached = self._cached[segment] = lookup.result().tokens
                recomputed = self._shared.recomputed
                if part := part_to_load(segment, cached=cached, recomputed=recomputed, prefix=prefix, tokens=tokens):
                    pieces[segment] = Piece.of(self._keys[segment], segment.start, part.start, part.stop)
            if not pieces:
                return
            batch = self._store.load(list(pieces.values()), self._shared.model.device)
            ends = batch.ends()
        finally:
            for lookup in lookups.values():
                if not lookup.cancel():
                    lookup.result().release()

        layers, row, arrived = list(batch.layers(self._shared.rotations)), 0, list[int]()
        del batch
        for piece, end in zip(pieces.values(), ends, strict=True):
            if end > piece.start:
                arrived += range(row, row + end - piece.start)
                self.loaded.append(range(piece.start, end))
            row += piece.end - piece.start
        if not arrived:
            return
        if len(arrived) < row:
            layers = [(keys[arrived], values[arrived]) for keys, values in layers]
        is_short = self.loaded[-1].stop - prefix - len(arrived) <= gaps.MAX_TOKENS_IN_ONE_PASS
        fill = gaps.fill_at_once if is_short and self._shared.fills_at_once else gaps.fill_in_turn
        fill(self._shared.model, state, self._input_ids.expand(rows, -1), self.loaded, layers)

    def save(self, state: Any) -> None:
        """Stores the parts of segments that the lookups did not find.

        Those were computed, so loaded KV is never stored again.
        """
        pieces = [
            Piece.of(self._keys[segment], segment.start, segment.start + cached, segment.stop)
            for segment, cached in self._cached.items()
            if cached < len(segment)
        ]
        if pieces:
            device = self._shared.model.device
            rows = torch.cat([torch.arange(piece.start, piece.end, device=device) for piece in pieces])
            layers = ((keys[rows], values[rows]) for keys, values in by_token(state))
            # Wait for the store, so that the very next call hits.
            self._store.save(pieces, layers, self._shared.rotations, device).ends()


def _checked_rotations(model: Any, shape: CacheShape) -> list[Rotation]:
    config, state = model.config.get_text_config(), shape.empty_cache()
    starts = probe_starts(getattr(config, "max_position_embeddings", None) or _PROBE_POSITIONS, _PROBE_RUN)
    positions = [start + step for start in starts for step in range(_PROBE_RUN)]
    try:
        input_ids = torch.full((1, len(positions)), config.vocab_size // 2, device=model.device)
        gaps.forward(model, state, input_ids, positions)
    except (MemoryError, torch.cuda.OutOfMemoryError) as error:
        raise kvplug.UnavailableError("there was no memory to check the model") from error
    except Exception as error:  # the model's own code may raise anything at positions that skip
        raise kvplug.LayoutError(f"its forward pass failed in the check: {type(error).__name__}: {error}") from error
    frequencies = [buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")]
    return find_rotations(by_token(state), positions, frequencies)
