"""Segments in the cache. Each is kept under its own tokens, with its keys rotated as if it began the prompt."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
from msgspec.structs import replace

from kvplug.client.binding import Binding, ForeignKeys
from kvplug.client.model import Model, binding_of
from kvplug.client.paged import PagedKV
from kvplug.client.results import Loaded, Stored
from kvplug.client.session import Session
from kvplug.core.keys import Keys, Tokens, as_list
from kvplug.segments.rotation import Rotation

# Part of the stored format. A segment's last chunk is filled up with zeros.
_CHUNK_TOKENS = 64
_GROUP = "segments"
_MAX_BATCH_BYTES = 128 * 1024**2


class Piece(NamedTuple):
    """The tokens [start, end) of a prompt, in a segment that begins at `position` and has these `digests`."""

    digests: tuple[bytes, ...]
    position: int
    start: int
    end: int
    id: int = 0
    """For the caller's own use."""
    tenant: str = ""
    """The tenant of the segment's keys. Without it, erasing the tenant would not find the stored chunks."""

    @classmethod
    def of(cls, keys: Keys, position: int, start: int, end: int) -> "Piece":
        return cls(keys.digests, position, start, end, tenant=keys.tenant)


class SegmentStore:
    """Stores and loads one rank's segments, through a second registration beside `model`. Close it as well as `model`.

    `shapes` has, for each layer, the (heads, head size) of its keys and then of its values.
    """

    def __init__(self, model: Model, shapes: Sequence[tuple[int, int]], dtype: torch.dtype) -> None:
        self._shapes, self._dtype = list(shapes), dtype
        self._format = " ".join(["token, head of", *(layout.format for layout in model.layouts.values())])
        session, layout = binding_of(model).session, self._paged(self._staging(1, "meta")).layout
        registration = replace(
            session.registration, chunk_tokens=_CHUNK_TOKENS, groups={_GROUP: layout}, purpose="segments"
        )
        self.model = Model(Binding(Session(session.runtime, registration), {}))
        """The model on which to look up the result of `keys`. A hit may reach past the segment's end."""
        self._max_chunks = max(_MAX_BATCH_BYTES // layout.block_bytes, 1)

    def keys(self, tokens: Tokens, *, salt: str | None = None, tags: Mapping[str, str] | None = None) -> Keys:
        """A segment's keys. Each depends on the whole segment, so two segments that begin alike share no chunk."""
        ids = as_list("tokens", tokens)
        padded = [len(ids), *ids, *[0] * (-(len(ids) + 1) % _CHUNK_TOKENS)]
        whole = self.model.keys(padded, salt=salt, tags=tags).digests[-1]
        chunks = range(math.ceil(len(ids) / _CHUNK_TOKENS))
        return self.model.opaque_keys([whole + chunk.to_bytes(4, "little") for chunk in chunks], salt=salt, tags=tags)

    def take_batch(self, waiting: deque[Piece]) -> list[Piece]:
        """Removes as much from the front of `waiting` as one batch should hold. It may cut a piece in two."""
        taken, room = [], self._max_chunks
        while waiting and room:
            piece = waiting.popleft()
            if len(chunks := _chunks(piece)) > room:
                cut = piece.position + chunks[room] * _CHUNK_TOKENS
                waiting.appendleft(piece._replace(start=cut))
                piece = piece._replace(end=cut)
            taken.append(piece)
            room -= len(_chunks(piece))
        return taken

    def load(self, pieces: Sequence[Piece], device: torch.device) -> "Batch":
        """Starts to copy pieces, which lookups have found, into new tensors."""
        batch = Batch(pieces, self._staging(_count_chunks(pieces), device))
        self._start_copies(batch, is_load=True)
        return batch

    def save(
        self,
        pieces: Sequence[Piece],
        layers: Iterable[tuple[torch.Tensor, torch.Tensor]],
        rotations: Sequence[Rotation],
        device: torch.device,
    ) -> "Batch":
        """Starts to store pieces that each begin where a hit of their segment ended, or where the segment begins.

        `layers` gives each layer's keys and values as [token, head, head size], for the tokens of all the pieces in
        order. `layers` has been read when this returns.
        """
        batch = Batch(pieces, self._staging(_count_chunks(pieces), device))
        batch.fill(layers, rotations)
        self._start_copies(batch, is_load=False)
        return batch

    def close(self) -> None:
        self.model.close()

    def _start_copies(self, batch: "Batch", is_load: bool) -> None:
        binding, used = binding_of(self.model.bind({_GROUP: self._paged(batch.tensors)})), 0
        for piece in batch.pieces:
            chunks = _chunks(piece)
            blocks = [*[None] * chunks.start, *range(used, used := used + len(chunks))]
            copy = binding.load if is_load else binding.store
            keys = ForeignKeys(piece.digests, piece.tenant)
            batch.copies.append(copy(keys, blocks, chunks.start * _CHUNK_TOKENS, chunks.stop * _CHUNK_TOKENS))

    def _staging(self, chunks: int, device: torch.device | str) -> list[torch.Tensor]:
        """Tensors in one allocation, which a GPU copies faster.

        They are zeroed, so no other request's KV is stored as padding.
        """
        tokens = chunks * _CHUNK_TOKENS
        sizes = [tokens * heads * size for heads, size in self._shapes]
        parts = torch.zeros(sum(sizes), dtype=self._dtype, device=device).split(sizes)
        return [part.view(tokens, *shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _paged(self, tensors: Sequence[torch.Tensor]) -> PagedKV:
        blocks = [tensor.unflatten(0, (-1, _CHUNK_TOKENS)) for tensor in tensors]
        return PagedKV(blocks, _CHUNK_TOKENS, format=self._format)


class Batch:
    """Pieces that are being loaded or stored, with the tensors that hold their whole chunks."""

    def __init__(self, pieces: Sequence[Piece], tensors: list[torch.Tensor]) -> None:
        self.pieces, self.tensors = list(pieces), tensors
        self.copies: list[Future[Loaded] | Future[Stored]] = []

    def done(self) -> bool:
        return all(copy.done() for copy in self.copies)

    def ends(self) -> list[int]:
        """Waits for the copies. Returns, for each piece, the token of the prompt up to which it was copied."""
        return [
            max(piece.start, min(piece.position + copy.result().end, piece.end))
            for piece, copy in zip(self.pieces, self.copies, strict=True)
        ]

    def layers(self, rotations: Sequence[Rotation]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """After a load: each layer's keys and values as `SegmentStore.save` takes them, at the pieces' positions.

        A piece's rows after its entry in `ends` hold no valid KV.
        """
        self.ends()
        rows, cos_sins = self._rows(), self._cos_sins(rotations, direction=1)
        for rotation, keys, values in zip(rotations, self.tensors[::2], self.tensors[1::2], strict=True):
            keys = keys[rows]
            rotation.rotate(keys, cos_sins[rotation])
            yield keys, values[rows]

    def fill(self, layers: Iterable[tuple[torch.Tensor, torch.Tensor]], rotations: Sequence[Rotation]) -> None:
        rows, cos_sins = self._rows(), self._cos_sins(rotations, direction=-1)
        for index, ((keys, values), rotation) in enumerate(zip(layers, rotations, strict=True)):
            keys = keys.clone()
            rotation.rotate(keys, cos_sins[rotation])
            self.tensors[2 * index][rows], self.tensors[2 * index + 1][rows] = keys, values

    def _rows(self) -> torch.Tensor:
        """Where the pieces' tokens lie in the tensors."""
        rows, used = [], 0
        for piece in self.pieces:
            first = used + (piece.start - piece.position) % _CHUNK_TOKENS
            rows.append(torch.arange(first, first + piece.end - piece.start, device="cpu"))
            used += len(_chunks(piece)) * _CHUNK_TOKENS
        return self._on_device(torch.cat(rows))

    def _cos_sins(self, rotations: Sequence[Rotation], direction: int) -> dict[Rotation, torch.Tensor]:
        shifts = torch.tensor([direction * piece.position for piece in self.pieces], device="cpu")
        lengths = torch.tensor([piece.end - piece.start for piece in self.pieces], device="cpu")
        return {
            rotation: self._on_device(rotation.cos_sin(shifts).repeat_interleave(lengths, dim=0))
            for rotation in set(rotations)
        }

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        # A blocking copy would wait for all the work that the engine has queued.
        return tensor.to(self.tensors[0].device, non_blocking=True)


def _chunks(piece: Piece) -> range:
    return range(
        (piece.start - piece.position) // _CHUNK_TOKENS, math.ceil((piece.end - piece.position) / _CHUNK_TOKENS)
    )


def _count_chunks(pieces: Iterable[Piece]) -> int:
    return sum(len(_chunks(piece)) for piece in pieces)
