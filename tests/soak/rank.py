"""One rank of an engine, in a process of its own. It computes KV, runs the copies, and checks all that is loaded."""

import itertools
from dataclasses import dataclass, field

import kv
import memory
import numpy as np
import torch
from prompts import SYSTEM_PROMPT_TOKENS, Prompt
from segments import Segments
from shape import LONGEST_PROMPT_TOKENS

import kvplug
from kvplug.connector import Report, Step, Worker
from kvplug.testing import MARKER, MockEngine


@dataclass(frozen=True)
class Span:
    """The tokens [start, end) of a request."""

    prompt: Prompt
    blocks: np.ndarray
    start: int
    end: int


@dataclass(frozen=True)
class Delivery:
    span: Span
    attempted_end: int
    cutoffs: kv.Cutoffs


@dataclass
class Orders:
    """One step, in the order in which a rank carries it out."""

    check: list[Delivery] = field(default_factory=list)
    overwrite: list[int] = field(default_factory=list)
    compute: list[Span] = field(default_factory=list)
    step: Step = field(default_factory=Step)


def count_blocks(kind):
    """An engine has room for two of the longest prompts."""
    return 2 * LONGEST_PROMPT_TOKENS // kind.groups[0].block_size


def register(cache, kind, rank, instance):
    return MockEngine(cache, kind.model, groups=kind.groups, blocks=count_blocks(kind), ranks=[rank], instance=instance)


class Rank:
    def __init__(self, cache, kind, rank, instance):
        engine = register(cache, kind, rank, instance)
        self._cache, self._kind, self._rank, self._worker = cache, kind, rank, Worker(engine.models[0])
        # As [block, layer, ...], whatever the order in memory.
        self._memory = {name: tensor.numpy().swapaxes(0, 1) for name, tensor in engine.memory[rank].items()}
        self._segments = Segments(engine.models[0]) if kind.has_segments else None

    def run(self, orders):
        for delivery, group in itertools.product(orders.check, self._kind.groups):
            self._check(delivery, group)
        # A freed block is overwritten at once, so a copy that still uses it stores or leaves wrong bytes.
        for blocks in self._memory.values():
            blocks[orders.overwrite] = np.full(2, MARKER, np.uint8).view(blocks.dtype)
        self._worker.start_loads(orders.step)
        for span, group in itertools.product(orders.compute, self._kind.groups):
            self._compute(span, group)
        self._worker.start_saves(orders.step)
        return Report.of(self._worker.poll())

    def use_segment(self, *arguments):
        return self._segments.use(*arguments)

    def measure(self):
        return memory.measure_this_process()

    def faults(self):
        return self._cache.faults

    def _compute(self, span, group):
        positions, blocks = (
            np.arange(span.start // group.block_size, span.end // group.block_size),
            self._memory[group.name],
        )
        computed = kv.compute(self._seeds(span.prompt, group, positions), positions, blocks[0].nbytes)
        blocks[span.blocks[positions]] = computed.view(blocks.dtype).reshape(-1, *blocks.shape[1:])

    def _check(self, delivery, group):
        span, what = delivery.span, f"{delivery.span.prompt}, model {self._kind.model}, {group.name}, {self._rank}"
        if len(needed := np.array(group.needed_blocks(span.start, span.end))):
            found = self._read(group, span.blocks[needed])
            kv.check(found, self._seeds(span.prompt, group, needed), needed, delivery.cutoffs, what)
        is_unused = np.ones(span.prompt.tokens // group.block_size, bool)
        for end in span.end, delivery.attempted_end:
            is_unused[group.needed_blocks(span.start, end)] = False
        unused = self._read(group, span.blocks[np.flatnonzero(is_unused)])
        assert (unused == MARKER).all(), f"a block that no load needed was written: {what}"

    def _read(self, group, ids):
        blocks = self._memory[group.name]
        return np.ascontiguousarray(blocks[ids]).reshape(-1, blocks[0].size).view(np.uint8)

    def _seeds(self, prompt, group, positions):
        owner = self._kind.model, group.name, 0 if group.replicated else self._rank.tp, self._rank.pp, prompt.tenant
        is_shared = positions < SYSTEM_PROMPT_TOKENS // group.block_size
        return np.where(is_shared, kv.seed_of(*owner), kv.seed_of(*owner, prompt.conversation))


def serve(pipe, config, *arguments):
    """Calls the methods of `Rank` that the engine names. A failed check ends the process."""
    torch.set_num_threads(1)
    rank = Rank(kvplug.Cache(config), *arguments)
    while True:
        method, values = pipe.recv()
        pipe.send(getattr(rank, method)(*values))
