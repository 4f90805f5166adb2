import numpy
import pytest
import torch

import kvplug
from kvplug.segments import checked_segments, gaps, marked_segments, part_to_load

PAIRS = [[50, 100], [0, 20], [20, 30]]


@pytest.mark.parametrize("given", [PAIRS, torch.tensor(PAIRS), numpy.array(PAIRS), map(tuple, PAIRS)], ids=type)
def test_segments_come_out_in_the_prompts_order(given):
    assert checked_segments(given, 100) == [range(20), range(20, 30), range(50, 100)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *[(value, "a list of") for value in (5, "0-5", {0: 5}, None, torch.tensor(5))],
        ([0, 5], "a pair of integers"),
        *[([pair], "a pair of integers") for pair in ([1], [1, 2, 3], [1.0, 2], ["1", "2"], [0, None], [False, True])],
        ([[-1, 5]], r"\[-1, 5\] is out of range"),
        ([[90, 101]], "the prompt has 100 tokens"),
        ([[5, 5]], "empty"),
        ([[9, 5]], "empty"),
        ([[19, 30], [0, 20]], r"\[0, 20\] and \[19, 30\] overlap"),
        ([[0, 20], [0, 20]], "overlap"),
    ],
    ids=str,
)
def test_bad_segments_are_refused(given, message):
    with pytest.raises(kvplug.InputError, match=message):
        checked_segments(given, 100)


@pytest.mark.parametrize(
    ("text", "segments"), [("abc", []), ("a|bc", []), ("a|bc|d|e", ["bc", "d"]), ("|ab||c|", ["ab", "c"])]
)
def test_markers(text, segments):
    found = marked_segments(list(text.encode()), ord("|"))
    assert [text[each.start : each.stop] for each in found] == segments


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({}, range(116, 200)),
        ({"recomputed": 0}, range(100, 200)),
        ({"recomputed": 100}, range(0)),
        ({"cached": 64}, range(116, 164)),
        ({"cached": 0}, range(0)),
        ({"prefix": 150}, range(150, 200)),
        ({"prefix": 256}, range(0)),
        ({"tokens": 200}, range(116, 199)),
    ],
    ids=str,
)
def test_what_is_loaded_of_a_segment(change, part):
    usual = {"cached": 128, "recomputed": 16, "prefix": 0, "tokens": 300}
    assert part_to_load(range(100, 200), **usual | change) == part


def test_gaps():
    assert gaps(10, [range(10, 20), range(25, 25), range(30, 40), range(40, 50)]) == [range(20, 30)]
    assert (gaps(0, [range(5, 9)]), gaps(3, [])) == ([range(5)], [])
