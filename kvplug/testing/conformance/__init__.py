"""The plugin contracts as pytest suites.

To test a plugin, subclass a suite under a name that begins with Test, and define the fixture that its docstring names.
"""

import pytest

_MODULES = "codecs", "full_tiers", "hashers", "policies", "pools", "tiers"
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in _MODULES))

from kvplug.testing.conformance.codecs import CodecSuite  # noqa: E402
from kvplug.testing.conformance.full_tiers import FullTierSuite  # noqa: E402
from kvplug.testing.conformance.hashers import HasherSuite  # noqa: E402
from kvplug.testing.conformance.policies import EvictionPolicySuite  # noqa: E402
from kvplug.testing.conformance.pools import DirectTierSuite  # noqa: E402
from kvplug.testing.conformance.tiers import TierSuite  # noqa: E402

__all__ = ["CodecSuite", "DirectTierSuite", "EvictionPolicySuite", "FullTierSuite", "HasherSuite", "TierSuite"]
