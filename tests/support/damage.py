"""A check that every shared store must pass, whichever folder its tests run in."""

from kvplug.testing import wait_until


def check_damaged_values_miss_and_are_repaired(cache, engine, tier, request):
    """Only the tier has the request's eight chunks, of eight tokens each."""
    keys = [bytes(key) for key in engine.models[0].chunk_keys(engine.keys(request))]
    value = memoryview(bytearray(9000))
    length = tier.read(keys[3:4], [[value]])[0]
    value[length - 1] ^= 1
    tier.write([keys[3], keys[5]], [[value[:length]], [memoryview(bytes(50_000))]])
    assert (engine.load(request), cache.status().tiers[1].details["damaged_chunks"]) == (24, 2)
    wait_until(lambda: not any(tier.contains([keys[3], keys[5]])))
    engine.save(request), cache.flush(), cache.clear(tier="cpu")
    assert engine.load(request) == 64
