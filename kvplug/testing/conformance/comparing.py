"""Compares long values. When the variable CI is set, pytest's full diff of a failed == can take many minutes."""

from reprlib import repr as shortened


def assert_equal(found: object, expected: object) -> None:
    __tracebackhide__ = True
    if found != expected:
        raise AssertionError(f"the result{_first_difference(found, expected)}")


def _first_difference(found: object, expected: object) -> str:
    kinds = (list, bytes, bytearray, memoryview)
    if isinstance(found, kinds) and isinstance(expected, kinds):
        if len(found) != len(expected):
            return f" has a length of {len(found)}, not {len(expected)}"
        for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if ours != theirs:
                return f"[{at}]{_first_difference(ours, theirs)}"
    return f" is {shortened(found)}, not {shortened(expected)}"
