"""kvplug, LMCache and the machine's limit on the same work, in alternate rounds. Every retrieve's bytes are checked."""

import ctypes
import hashlib
import itertools
import mmap
import os
import random
import subprocess
import sys
import tempfile
import time
from array import array
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch
import zmq
from sides import BLOCK_TOKENS, CHUNK_TOKENS, KVPlug, KVPlugScheduler, LMCache
from targets import check, exit_status

from kvplug.testing import wait_until

LLAMA_8B, TINY = (32, 8, 128), (2, 1, 8)
LIMIT, SEEDS = "limit", itertools.count()
THROUGH_THE_CONNECTOR = ", through the connector"
ECHO = "import sys, zmq\ns = zmq.Context().socket(zmq.REP)\ns.bind(sys.argv[1])\nwhile True: s.send(s.recv())"

BACK_TO_BACK, AFTER_IDLING = "Lookup of 32k tokens, back to back", "The same, after 10 ms of idling"
# The least lead over LMCache, for the rows that have a target.
TARGETS = {BACK_TO_BACK: 10, AFTER_IDLING: 6, "Store, 1 thread": 2.5, "Retrieve, 1 thread": 2.5, "Server ready": 5}
LEADS = {}


class KV:
    """For each layer [K and V, block, token, head, value], with two shuffled lists of blocks."""

    def __init__(self, shape, tokens):
        (layers, *head), blocks = shape, tokens // BLOCK_TOKENS
        values = torch.randint(1, 30000, (2, 2 * blocks + 1, BLOCK_TOKENS, *head), dtype=torch.int16)
        self.layers = [(values + layer).view(torch.bfloat16) for layer in range(layers)]
        ids = random.Random(0).sample(range(1, 2 * blocks + 1), 2 * blocks)
        self.source, self.target = ids[:blocks], ids[blocks:]
        self.nbytes = layers * values[:, :blocks].nbytes

    def check_and_wipe(self):
        for layer in self.layers:
            bits = layer.view(torch.int16)
            assert torch.equal(bits[:, self.source], bits[:, self.target]), "the bytes differ"
            bits[:, self.target] = 0


class Clock:
    def __init__(self):
        self.seconds = defaultdict(lambda: defaultdict(list))

    def time(self, row, name, function, *arguments):
        began = time.perf_counter()
        result = function(*arguments)
        self.seconds[row][name].append(time.perf_counter() - began)
        return result

    def report(self, unit, convert):
        for row, by_name in self.seconds.items():
            # The first round warms up.
            report(row, {name: median(seconds[1:]) for name, seconds in by_name.items()}, unit, convert)


def report(row, costs, unit, convert):
    ours, limit = costs["kvplug"], costs.get(LIMIT)
    best, mode = min((cost, name) for name, cost in costs.items() if name.startswith("LMCache"))
    LEADS[row] = best / ours
    cells = [f"{convert(cost):.3g} {unit}" if cost else "" for cost in (ours, best, limit)]
    print(
        f"| {row} | {' | '.join(cells)} | {best / ours:.1f}x | {mode.removeprefix('LMCache').strip(' ()')} |",
        flush=True,
    )


def new_prompt(tokens):
    return random.Random(next(SEEDS)).choices(range(128_000), k=tokens)


def all_sides(stack, kv, **options):
    # Where LMCache's server copies, attaching moves the tensors, so that comes first.
    sides = [*(LMCache(mode=mode, **options) for mode, _ in reversed(LMCache.MODES)), KVPlug(**options)]
    return [stack.enter_context(side).attach(kv) for side in sides]


def await_store(side, prompt):
    """LMCache can answer a store before lookups see it."""
    wait_until(lambda: side.cached(prompt) == len(prompt))


def lookup():
    prompt, other, clock = new_prompt(32768), new_prompt(CHUNK_TOKENS), Clock()
    with ExitStack() as stack:
        sides = all_sides(stack, kv := KV(TINY, len(prompt)))
        stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", ECHO, "ipc://@echo"])).kill)
        echo = stack.enter_context(zmq.Context.instance().socket(zmq.REQ))
        echo.connect("ipc://@echo")

        def floor():
            packed, digests = array("I", prompt).tobytes(), [bytes(32)]
            for at in range(0, len(packed), 4 * CHUNK_TOKENS):
                digests.append(hashlib.sha256(digests[-1] + packed[at : at + 4 * CHUNK_TOKENS]).digest())
            echo.send(b"".join(digests))
            echo.recv()

        for side in sides:
            side.store(prompt)
            await_store(side, prompt)
            side.lookup(prompt)
            side.retrieve(prompt)
            kv.check_and_wipe()
        rows = {BACK_TO_BACK: 0.0, AFTER_IDLING: 0.01}
        scheduler = KVPlugScheduler(sides[-1])
        takers = [*sides, scheduler, None]
        for _, (row, pause), side, _ in itertools.product(range(20), rows.items(), takers, range(20)):
            if side:
                own_row = row + THROUGH_THE_CONNECTOR * (side is scheduler)
                assert clock.time(own_row, side.name, side.lookup, prompt) == len(prompt)
                side.release(prompt)
                side.cached(other)  # a release is not acknowledged, so this keeps it out of the next timing
            else:
                clock.time(row, LIMIT, floor)
            if pause:
                time.sleep(pause)
    for row in rows:  # the others' times are the same in both rows
        clock.seconds[row + THROUGH_THE_CONNECTOR] = clock.seconds[row] | clock.seconds[row + THROUGH_THE_CONNECTOR]
    clock.report("ms", lambda seconds: 1e3 * seconds)


def copies():
    nbytes, clock = 2**29, Clock()
    source, target = torch.ones(nbytes, dtype=torch.uint8), torch.ones(nbytes, dtype=torch.uint8)

    def memcpy(pool, threads):
        parts = [[part.data_ptr() for part in whole.chunk(threads)] for whole in (target, source)]
        list(pool.map(ctypes.memmove, *parts, [nbytes // threads] * threads))

    for threads in 1, 2:
        torch.set_num_threads(threads)
        kv = KV(LLAMA_8B, 4096)
        store, retrieve = (f"{what}, {threads} thread{'s' * (threads > 1)}" for what in ("Store", "Retrieve"))
        with ExitStack() as stack:
            sides, pool = all_sides(stack, kv, threads=threads), stack.enter_context(ThreadPoolExecutor(threads))
            for _ in range(10):
                for side in sides:
                    clock.time(store, side.name, side.store, prompt := new_prompt(4096))
                    await_store(side, prompt)
                    assert side.lookup(prompt) == len(prompt)
                    clock.time(retrieve, side.name, side.retrieve, prompt)
                    kv.check_and_wipe()
                    side.empty_pool()
                for row in store, retrieve:
                    clock.time(row, LIMIT, memcpy, pool, threads)
    clock.report("GB/s", lambda seconds: kv.nbytes / seconds / 1e9)


def disk():
    """A write ends when the files are synced, and a read begins with nothing cached. Neither side compresses."""
    kv, clock, chunks = KV(LLAMA_8B, 4096), Clock(), 4096 // CHUNK_TOKENS
    write, read = "Store through to disk", "Lookup and retrieve from disk"
    torch.set_num_threads(2)
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sides = [stack.enter_context(kind(2, root / kind.__name__)).attach(kv) for kind in (KVPlug, LMCache)]
        threads, plain = (
            stack.enter_context(ThreadPoolExecutor(4)),
            memoryview(mmap.mmap(-1, kv.nbytes, mmap.MAP_PRIVATE)),
        )
        plain[:] = random.randbytes(2**20) * (kv.nbytes // 2**20)

        def files():
            return [path for path in root.rglob("*") if path.suffix in (".kv", ".data", ".plain")]

        def store(side, prompt):
            side.store(prompt)
            wait_until(lambda: len(files()) == chunks)
            os.sync()

        def load(side, prompt):
            assert side.lookup(prompt) == len(prompt)
            side.retrieve(prompt)

        def plain_files(move):
            def one(number):
                descriptor = os.open(root / f"{number}.plain", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
                move(descriptor, [plain[number * kv.nbytes // chunks :][: kv.nbytes // chunks]])
                os.close(descriptor)

            list(threads.map(one, range(chunks)))
            os.sync()

        for _ in range(8):
            for side in sides:
                clock.time(write, side.name, store, side, prompt := new_prompt(4096))
                side.empty_pool()
                for path in files():
                    with path.open() as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                clock.time(read, side.name, load, side, prompt)
                kv.check_and_wipe()
                side.empty_pool()
                remove(files())
            clock.time(write, LIMIT, plain_files, os.writev)
            clock.time(read, LIMIT, plain_files, os.readv)
            remove(files())
    clock.report("GB/s", lambda seconds: kv.nbytes / seconds / 1e9)


def remove(paths):
    for path in paths:
        path.unlink()
    os.sync()


def start():
    ready, idle = defaultdict(list), {}
    for _, kind in itertools.product(range(6), (KVPlug, LMCache)):
        with kind() as side:
            ready[kind.__name__.replace("KVPlug", "kvplug")].append(side.ready_seconds)
            idle[side.name.split()[0]] = side.idle_bytes()
    report("Server ready", {name: median(seconds[1:]) for name, seconds in ready.items()}, "s", float)
    report("Idle server's memory, beyond its pool", idle, "MiB", lambda size: size / 2**20)
    peer = Path(os.environ["PEER"])
    ours = sum(path.stat().st_size for path in (peer / "kvplug").rglob("*"))
    sizes = {"kvplug": ours, "LMCache": int((peer / "installed-bytes").read_text())}
    report("Installed, beyond torch", sizes, "MiB", lambda size: size / 2**20)


if __name__ == "__main__":
    print("| | kvplug | LMCache | The machine's limit | kvplug's lead | LMCache's mode |\n|---|---|---|---|---|---|")
    for part in sys.argv[1:] or ("lookup", "copies", "disk", "start"):
        {"lookup": lookup, "copies": copies, "disk": disk, "start": start}[part]()
    print("\nBoth ran on a CPU. LMCache's tuned path is CUDA, which was not measured.\n")
    for row, target in TARGETS.items():
        if row in LEADS or not sys.argv[1:]:
            check(f"{row}: kvplug's lead", LEADS[row], at_least=target)
    sys.exit(exit_status())
