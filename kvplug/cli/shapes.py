"""The shapes of real models' KV on one rank, with 16-bit values."""

from typing import NamedTuple

BLOCK_TOKENS = 16


class Shape(NamedTuple):
    tensors: int
    token_bytes: int
    """The bytes of one token in each tensor."""

    @property
    def fragment_bytes(self) -> int:
        return BLOCK_TOKENS * self.token_bytes


SHAPES = {
    "llama-3.1-70b-tp8": Shape(80, 2 * 1 * 128 * 2),
    "deepseek-v3": Shape(61, 576 * 2),
    "qwen2.5-7b": Shape(28, 2 * 4 * 128 * 2),
    "llama-3.1-8b": Shape(32, 2 * 8 * 128 * 2),
    "llama-3.1-8b-all-layers": Shape(1, 32 * 2 * 8 * 128 * 2),
}
