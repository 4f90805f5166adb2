"""The conformance suite's test of late bytes, with a store that really stops for longer than the tier waits."""

import pytest

from kvplug.testing import conformance


@pytest.mark.slow
def test_valkey_moves_no_byte_after_a_call_has_timed_out(valkey, prefix, open_tier):
    tier = open_tier(valkey.config(prefix=prefix, timeout_seconds=1))
    conformance.TierSuite().test_no_byte_moves_after_a_call_has_ended(tier, valkey.paused())
