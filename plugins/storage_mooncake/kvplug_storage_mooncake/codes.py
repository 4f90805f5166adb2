"""Mooncake's error codes, from its types.h."""

NO_ROOM = -200
BEING_WRITTEN = -703
NOT_FOUND = -704

_MEANINGS = {
    NO_ROOM: "the store is full of leased values, or no data node gives it memory",
    -707: "the transfer outlasted the value's lease",
    -800: "a transfer with a data node failed",
    -900: "the master cannot be reached",
    -901: "the master does not answer",
}


def describe(code: int) -> str:
    return f"{_MEANINGS.get(code, 'it reports a failure')} (error {code})"
