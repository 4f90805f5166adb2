"""What a scheduler tells the service with a lookup, so that the service can decide how much to fetch and hold."""

from typing import Annotated, Literal, TypeAlias

import msgspec

MAX_SECONDS = 86400
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]

Takes: TypeAlias = Literal["what_fits", "whole", "whole_from_pool", "already_pinned"]
"""What a lookup may take of the pool.

- `what_fits`: the longest hit for which there is room and time.
- `whole`: the whole hit. If that has no room, or its tier no time, the lookup is put off.
- `whole_from_pool`: as `whole`, but it is also put off if a backing tier has more.
- `already_pinned`: as `whole_from_pool`, and only chunks that others hold already.
"""


class Terms(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a scheduler knows of a request's place in its queue, and of its engine."""

    takes: Takes = "what_fits"
    prefill_seconds: Seconds = 0
    """How long the engine takes to compute one token. With 0, loading always counts as faster."""
    busy_seconds: Seconds = 0
    """How long the requests ahead of this one will keep the engine busy."""

    @property
    def can_wait(self) -> bool:
        return self.takes != "what_fits"

    @property
    def may_fetch(self) -> bool:
        return self.takes in ("what_fits", "whole")

    def is_better_computed(self, tokens: float, load_seconds: float) -> bool:
        """Whether to compute these tokens rather than load them.

        A load leaves the engine free for other requests. So it is given up only if it takes twice as long as computing,
        and at least 50 ms longer.
        """
        compute = tokens * self.prefill_seconds
        return compute > 0 and load_seconds >= self.busy_seconds + max(2 * compute, compute + 0.05)
