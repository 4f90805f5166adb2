"""What a scheduler asks of each host's server, through a worker there."""

from typing import TypeAlias

import msgspec

from kvplug.core import calls

RelayedCall: TypeAlias = (
    calls.Lookup
    | calls.Claim
    | calls.Release
    | calls.CountRequest
    | calls.CountLoad
    | calls.Retain
    | calls.StopRetaining
)


class HostCall(msgspec.Struct, frozen=True, array_like=True):
    """A call for one host's server.

    A lookup's `number` identifies its answer, and replaces its ticket in later calls.
    """

    host: int
    call: RelayedCall
    number: int


class HostAnswer(msgspec.Struct, frozen=True, array_like=True):
    number: int
    end: int
    is_put_off: bool
    is_cut_short: bool
    seconds: float
    sources: dict[int, str] = {}
    pool: str = ""
