from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from kvplug.core.backing.scratch import ScratchLender


def test_calls_on_different_threads_reuse_one_buffer():
    lender = ScratchLender()

    def call():
        with lender.lend() as scratch:
            return scratch.buffer("stored", 4096).obj

    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(call).result() is call()


def test_calls_at_once_share_nothing_and_only_some_of_their_buffers_are_kept():
    lender = ScratchLender()
    lender.keep_at_most(2)

    def five_at_once():
        with ExitStack() as calls:
            return {calls.enter_context(lender.lend()) for _ in range(5)}

    first, second = five_at_once(), five_at_once()
    assert (len(first), len(second), len(first & second)) == (5, 5, 2)
