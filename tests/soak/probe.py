"""Asks each tier by itself for a hit, which the engines cannot: a lookup takes the first tier that has a chunk."""

import itertools

from shape import TIERS

from kvplug.testing import MockEngine, MockGroup, MockRequest


class Probe:
    def __init__(self, cache):
        self._cache, self._numbers = cache, itertools.count()
        self._engine = MockEngine(cache, "probe", chunk_tokens=8, groups=[MockGroup()])

    def store(self):
        """A new prompt of one chunk, from a new tenant, in every tier that works."""
        request = MockRequest(range(8), salt=f"probe {next(self._numbers)}")
        self._engine.save(request)
        self._cache.flush()
        return request

    def remove(self, request, tiers):
        for tier in tiers:
            self._cache.clear(tenant=request.salt, tier=tier)

    def load(self, request):
        """The tier that delivered the right bytes, or None."""
        (model,) = self._engine.models
        with self._engine.blocks_for(request) as blocks, model.lookup(self._engine.keys(request)) as hit:
            loaded = model.retrieve(hit, blocks).result()
            self._engine.check(request, blocks, model.rank, 0, loaded.end, attempted_end=hit.end)
            return next(iter(hit.tokens_by_tier())) if loaded.tokens else None

    def tiers_that_hit(self):
        request, tiers = self.store(), set()
        while tier := self.load(request):
            assert tier not in tiers, f"an erased chunk was served: the probe's, from tier {tier!r}"
            tiers.add(tier)
            self.remove(request, {tier, TIERS[0]})
        return tiers
