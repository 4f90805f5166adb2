"""What tenants ask: conversations that begin with one system prompt, grow, and come back after shorter or longer."""

from collections import deque
from dataclasses import dataclass, replace

from shape import LONGEST_PROMPT_TOKENS, TENANTS

SYSTEM_PROMPT_TOKENS = 2048
REMEMBERED_PROMPTS = 200
UNSALTED = 3
"""This tenant sends no salt."""


@dataclass(frozen=True)
class Prompt:
    tenant: int
    conversation: int
    tokens: int

    @property
    def salt(self):
        return salt_of(self.tenant)

    def token_ids(self):
        return [*range(SYSTEM_PROMPT_TOKENS), *[self.conversation] * (self.tokens - SYSTEM_PROMPT_TOKENS)]


POPULAR_LONG_PROMPT = Prompt(tenant=1, conversation=0, tokens=LONGEST_PROMPT_TOKENS)


def salt_of(tenant):
    return None if tenant == UNSALTED else f"tenant {tenant}"


def pick_tenant(rng):
    """The first sends a fifth of all requests."""
    return int(TENANTS * rng.random() ** 3)


class Traffic:
    def __init__(self, rng):
        self._rng, self._latest = rng, deque(maxlen=REMEMBERED_PROMPTS)

    def next_prompt(self):
        rng = self._rng
        if rng.random() < 0.04:
            prompt = POPULAR_LONG_PROMPT
        elif self._latest and rng.random() < 0.55:
            # Few come back late, and only the lower tiers still have those.
            earlier = self._latest[int(len(self._latest) ** rng.random()) - 1]
            tokens = earlier.tokens + rng.choice([0, rng.randrange(2048)])
            prompt = replace(earlier, tokens=min(tokens, LONGEST_PROMPT_TOKENS))
        else:
            is_longest = rng.random() < 0.01
            tokens = LONGEST_PROMPT_TOKENS if is_longest else int(4096 * 32 ** rng.random() ** 4)
            prompt = Prompt(pick_tenant(rng), rng.getrandbits(30), tokens)
        self._latest.appendleft(prompt)
        return prompt

    def burst(self, requests):
        """An engine that has just been restarted has no earlier prompts."""
        return self._rng.choices(self._latest or [POPULAR_LONG_PROMPT], k=requests)
