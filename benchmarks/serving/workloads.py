"""The requests. Every side gets the same prompts, in the same order."""

import functools
import itertools
import random
from typing import Any

from .model import MODEL
from .sides import KVPlugSegments, Side

QUESTION_TOKENS = 12


@functools.cache
def _words() -> list[str]:
    from transformers import AutoTokenizer  # redrawing an earlier run does without it

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pieces = [tokenizer.decode([token]) for token in range(4000)]
    words = [piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha() and piece.isascii()]
    return [word for word in words if len(tokenizer.encode(word)) == 1]


class Workload:
    name: str
    title: str
    rounds = 3
    # Every round has the same prompts. The side with no connector, which is slow, then takes only two rounds.
    repeats_its_prompts = False
    at_once = 1
    answer_tokens = 4
    # Before each round, as if other traffic had passed. The unlimited side keeps everything.
    empties_own_cache = False
    uses_disk = False
    # The tokens of one round that a connector has to load if it works, and the most that vLLM's own cache may serve.
    min_loaded_tokens = 0
    max_own_cache_tokens = 0

    def earlier_prompts(self) -> list[str]:
        """Sent once before the rounds, untimed."""
        return []

    def prompts(self, number: int) -> list[str]:
        """Those of one round."""
        raise NotImplementedError

    def extra_body(self, side: Side) -> dict[str, Any]:
        return {}

    def text(self, tokens: int, *seed: object) -> str:
        """Random words of one token each. The same seed gives the same beginning, whatever the length."""
        return "".join(random.Random(repr((self.name, seed))).choices(_words(), k=tokens))


class FirstToken(Workload):
    """One prompt of 2,049 tokens, again and again.

    The sides differ by a few milliseconds, while the model's time varies by a tenth or more. So a hit leaves it only
    one token to compute, and there are many rounds.
    """

    name = "first-token"
    title = "One long prompt again"
    rounds = 240
    answer_tokens = 1
    repeats_its_prompts = True
    empties_own_cache = True
    min_loaded_tokens = 2048

    def earlier_prompts(self) -> list[str]:
        return self.prompts(0)

    def prompts(self, number: int) -> list[str]:
        return [self.text(2048 + 1)]


class Conversations(Workload):
    """Five conversations that together outgrow vLLM's own cache. In a round, each grows by a turn of 128 tokens."""

    name = "conversations"
    title = "Conversations"
    min_loaded_tokens = 5 * 640

    def earlier_prompts(self) -> list[str]:
        return self.prompts(-1)

    def prompts(self, number: int) -> list[str]:
        return [self.text(640 + QUESTION_TOKENS + 128 * (number + 1), conversation) for conversation in range(5)]


class SystemPrompt(Workload):
    """Four questions after one system prompt, two at a time. Once it is back, vLLM's own cache serves it."""

    name = "system-prompt"
    title = "A shared system prompt"
    at_once = 2
    empties_own_cache = True
    min_loaded_tokens = 1024
    max_own_cache_tokens = 3 * 1024

    def earlier_prompts(self) -> list[str]:
        return self.prompts(-1)[:1]

    def prompts(self, number: int) -> list[str]:
        return [self.text(1024) + self.text(QUESTION_TOKENS, number, question) for question in range(4)]


class Documents(Workload):
    """Four known documents in a new order. No exact cache can reuse more than the instructions before them."""

    name = "documents"
    title = "Reordered documents"
    empties_own_cache = True
    INSTRUCTION_TOKENS, DOCUMENT_TOKENS, COUNT = 128, 256, 4
    min_loaded_tokens = INSTRUCTION_TOKENS
    # kvplug computes the first 16 tokens of each segment again.
    MIN_TOKENS_LOADED_WITH_SEGMENTS = INSTRUCTION_TOKENS + COUNT * (DOCUMENT_TOKENS - 16)

    def earlier_prompts(self) -> list[str]:
        return self.prompts(-1)

    def prompts(self, number: int) -> list[str]:
        # The first four prompts each begin with another document. Later ones share a longer prefix with those.
        later_orders = list(itertools.permutations(range(1, self.COUNT)))
        lap, first = divmod(number + 1, self.COUNT)
        order = [(first + step) % self.COUNT for step in (0, *later_orders[lap % len(later_orders)])]
        documents = "".join(self.text(self.DOCUMENT_TOKENS, "document", each) for each in order)
        return [self.text(self.INSTRUCTION_TOKENS) + documents + self.text(QUESTION_TOKENS, number)]

    def extra_body(self, side: Side) -> dict[str, Any]:
        if not isinstance(side, KVPlugSegments):
            return {}
        starts = [self.INSTRUCTION_TOKENS + self.DOCUMENT_TOKENS * each for each in range(self.COUNT + 1)]
        return {"kv_transfer_params": {"kvplug": {"segments": list(itertools.pairwise(starts))}}}


class NothingToReuse(Workload):
    name = "no-reuse"
    title = "Nothing to reuse"

    def prompts(self, number: int) -> list[str]:
        return [self.text(512 + QUESTION_TOKENS, number)]


class CpuTime(Workload):
    """Nothing to reuse, for CPU time. Each prompt fills two chunks, which the connector saves."""

    name = "cpu-time"
    title = "CPU time with nothing to reuse"
    rounds = 24
    answer_tokens = 8

    def prompts(self, number: int) -> list[str]:
        return [self.text(256 + QUESTION_TOKENS, number)]


class BurstFromDisk(Workload):
    """Six known prompts arrive at once, when a connector has them on disk alone."""

    name = "burst"
    title = "A burst from disk"
    repeats_its_prompts = True
    at_once = 6
    empties_own_cache = uses_disk = True
    min_loaded_tokens = 6 * 512

    def earlier_prompts(self) -> list[str]:
        return self.prompts(0)

    def prompts(self, number: int) -> list[str]:
        return [self.text(512 + QUESTION_TOKENS, each) for each in range(self.at_once)]


# The burst is last, because the connectors start again for it.
WORKLOADS: dict[str, Workload] = {
    each.name: each()
    for each in (FirstToken, Conversations, SystemPrompt, Documents, NothingToReuse, CpuTime, BurstFromDisk)
}
