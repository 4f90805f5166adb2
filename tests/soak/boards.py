"""What the soak and its engines tell each other: plain shared numbers, since a killed process would keep a lock."""

import ctypes

from shape import TENANTS, TIERS

Count, Time = ctypes.c_int64, ctypes.c_double


class SoakBoard(ctypes.Structure):
    """The soak writes it, and all engines read it."""

    _fields_ = (
        ("is_resting", ctypes.c_bool),
        ("wants_requests", ctypes.c_bool),
        ("bursts", Count),
        # See `kv.Cutoffs`.
        ("erased_before", Time * TENANTS),
        ("expired_before", Time),
    )


class EngineBoard(ctypes.Structure):
    """One engine writes it."""

    _fields_ = (
        ("stepped_at", Time),
        ("busy_since", Time),  # when its oldest request arrived, or 0
        # All its stores of KV that was computed before these times have been started, and have finished.
        ("stores_started_before", Time * TENANTS),
        ("stores_finished_before", Time),
        ("requests", Count),
        ("peak_waiting", Count),
        ("longest_load_tokens", Count),
        ("checked_tokens", Count),
        ("checked_segment_tokens", Count),
        ("loaded_tokens_by_tier", Count * len(TIERS)),
        ("requests_by_tenant", Count * TENANTS),
        ("asked_after_erasure", Count),
        ("asked_after_expiry", Count),
        ("retained_tokens", Count),
        ("prefetched_tokens", Count),
    )
