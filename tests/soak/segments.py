"""Documents that are stored as segments, and loaded at another position each time."""

import kv
import numpy as np
import torch

from kvplug.segments import Piece, Rotation, SegmentStore

CPU = torch.device("cpu")
HEAD_SIZE = 8
TOKEN_BYTES = 2 * HEAD_SIZE * 4
# A real rotation rounds, and the bytes could then not be compared exactly.
NO_ROTATION = [Rotation(torch.empty(0))]


class Segments:
    def __init__(self, model):
        self._store = SegmentStore(model, [(1, HEAD_SIZE)] * 2, torch.float32)

    def use(self, salt, document, position, cutoffs):
        """Loads and checks what is cached of a document, and saves the rest. Returns the tokens that were loaded."""
        tokens, seed = 50 + document % 300, kv.seed_of("segment", salt, document)
        keys = self._store.keys([document] * tokens, salt=salt)
        with self._store.model.lookup(keys) as hit:
            found, loaded = min(hit.tokens, tokens), 0
            if found:
                batch = self._store.load([Piece.of(keys, position, position, position + found)], CPU)
                loaded = batch.ends()[0] - position
        if loaded:
            delivered = torch.cat(next(batch.layers(NO_ROTATION)), dim=2)[:loaded, 0].numpy().view(np.uint8)
            kv.check(delivered, seed, np.arange(loaded), cutoffs, f"segment {document} of {salt}")
        if loaded < tokens:
            computed = torch.from_numpy(kv.compute(seed, np.arange(loaded, tokens), TOKEN_BYTES).view(np.float32))
            rest = Piece.of(keys, position, position + loaded, position + tokens)
            self._store.save([rest], [computed[:, None].split(HEAD_SIZE, dim=2)], NO_ROTATION, CPU).ends()
        return loaded
