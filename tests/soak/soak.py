"""`make soak`: mock engines on one server whose tiers are all too small, under a seeded schedule of faults."""

import argparse
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import median

import stores
from clients import KINDS, Client
from faults import FAULTS

import kvplug
from kvplug.testing import MockEngine, MockRequest, ServerProcess, assert_idle

TIERS = ("cpu", "disk", "valkey")
DISK_BYTES = 3 * 2**20
MAX_AGE_SECONDS = 15
HANG_SECONDS, RESUME_SECONDS = 30, 60
# The server is replaced only early on, so that one process lives long enough to show a leak.
REPLACING, WARM_AT = 0.25, 0.5
MOST_GROWTH_BYTES, MOST_MORE_DESCRIPTORS = 3 * 2**20, 8
# The server's memory rises by about 20 MiB before it levels off, so a shorter run ends while it is still warming up.
FULL_MINUTES, MOST_GROWTH_WHILE_WARMING_BYTES = 20, 10 * 2**20
# Connections to Valkey come and go with the load, so they are counted apart. Each has a thread and nine descriptors.
# A tier runs this many calls at once: four each of probes, reads and writes, and three chores.
DESCRIPTORS_A_CONNECTION, MOST_CONNECTIONS = 9, 15


class World(ExitStack):
    def __init__(self):
        super().__init__()
        self._absent, self.samples, self.clients = set(), [], []

    def start(self, rng):
        self.disk = Path(self.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={2 * DISK_BYTES}", "none", self.disk], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", self.disk])
        self.valkey = self.enter_context(
            closing(stores.Valkey("--maxmemory", "16mb", "--maxmemory-policy", "allkeys-lru"))
        )
        os.environ["SOAK_KEY"], encrypted = rng.randbytes(32).hex(), {"encryption_key_env": "SOAK_KEY"}
        disk = {"type": "disk", "path": str(self.disk), "size": DISK_BYTES, **encrypted}
        config = {
            "tiers": [{"type": "cpu", "size": "1MiB"}, disk, self.valkey.config(timeout_seconds=1, **encrypted)],
            "max_age_seconds": MAX_AGE_SECONDS,
            "tenant_share": 0.4,
            "plugins": [{"type": "metrics", "port": stores.free_port()}],
            "backing": {"call_seconds": 1.5},
            "chunk_tokens": 8,
            "lookup_seconds": 1,
            "hold_seconds": 3600,  # so that a hold which leaks stays to be seen
        }
        self.server = self.enter_context(ServerProcess(config))
        self.cache = self.enter_context(kvplug.Cache({**self.server.config, "connect_seconds": 60}))
        self.engine, self._stored_at = MockEngine(self.cache, "watched"), {}
        self.callback(lambda: [client.process.kill() for client in self.clients])
        self.clients = [Client(self.server.config, kind, rng) for kind in KINDS]

    @contextmanager
    def absent(self, part):
        self._absent.add(part)
        yield
        if isinstance(part, Client):
            part.excuse()
        self._absent.remove(part)

    def watch(self, seconds, until=lambda: False):
        deadline = time.monotonic() + seconds
        while not until():
            assert self.server in self._absent or self.server.process.poll() is None, "the server died"
            for client in set(self.clients) - self._absent:
                assert client.process.is_alive(), "a client failed"
                if time.monotonic() - min(client.beats) > HANG_SECONDS:
                    os.kill(client.process.pid, signal.SIGUSR1)
                    time.sleep(1)
                    raise AssertionError("a client hangs; its stacks are above")
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True

    def await_hits(self):
        """For every client, and from every tier. Returns the seconds that it took."""
        began, first = time.monotonic(), {}

        def have_risen():
            hits = {number: sum(client.hit_tokens) for number, client in enumerate(self.clients)}
            with suppress(kvplug.UnavailableError):
                hits |= dict.fromkeys(TIERS, 0) | self.cache.status().counters.hit_tokens_by_tier
                return all([count > first.setdefault(name, count) for name, count in hits.items()])  # noqa: C419

        assert self.watch(RESUME_SECONDS, have_risen), f"hits did not resume: {self.cache.status()}"
        return time.monotonic() - began

    def check_expiry(self):
        """Its tenant is within its share, and retains its prompts, so nothing but their age removes them."""
        for first, stored_at in list(self._stored_at.items()):
            if time.monotonic() > stored_at + MAX_AGE_SECONDS:
                assert not self.engine.load(MockRequest([first] * 8, "watched")), "an expired chunk was served"
                del self._stored_at[first]
        self.engine.save(request := MockRequest([first := time.time_ns() % 2**32] * 8, "watched"))
        self.engine.models[0].retain(self.engine.keys(request), seconds=2 * MAX_AGE_SECONDS)
        self._stored_at[first] = time.monotonic()

    def sample(self):
        process = Path(f"/proc/{self.server.process.pid}")
        private = 1024 * int(re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())[1])
        connections = 0
        for thread in (process / "task").iterdir():
            with suppress(OSError):  # it has just ended
                connections += (thread / "comm").read_text().startswith("Valkey-GLIDE")
        others = len(os.listdir(process / "fd")) - DESCRIPTORS_A_CONNECTION * connections
        self.samples.append((private, others, connections))


def schedule(rng, elapsed, samples):
    """Every kind in turn, shuffled, until the time is up. `elapsed` gives the share of it that has passed."""
    replacing = ["kill the server", "restart the server"]
    names = [*replacing, *(name for name in FAULTS if name not in replacing)]
    yield from names  # so that even a short run has them all
    while True:
        for name in rng.sample(names, len(names)):
            if elapsed() >= 1 and len(samples) > 1:
                return
            if name not in replacing or elapsed() < REPLACING:
                yield name


def main(minutes, seed):
    rng, counts, slowest = random.Random(seed), Counter(), 0
    with World() as world:
        world.start(rng)
        world.await_hits()
        began = time.monotonic()

        def elapsed():
            return (time.monotonic() - began) / (60 * minutes)

        for name in schedule(rng, elapsed, world.samples):
            own = random.Random(f"{seed} {name} {counts[name]}")
            with FAULTS[name](world, own):
                world.watch(own.choice([0.1, 1, 2, 5]))
            resumed = world.await_hits()
            counts[name], slowest = counts[name] + 1, max(slowest, resumed)
            world.watch(0.5)
            world.check_expiry()
            world.sample()
            private, descriptors, connections = world.samples[-1]
            if elapsed() < WARM_AT:
                world.samples.clear()
            server = f"{private / 2**20:.1f} MiB, {connections} connections, {descriptors} other descriptors"
            print(f"{elapsed():4.0%} {name}: hits after {resumed:.1f} s; {server}", flush=True)

        # The clients stay, since leaving would end their holds.
        for client in world.clients:
            client.is_resting.value = True
        world.engine.close()
        world.watch(1)
        assert_idle(world.cache, HANG_SECONDS)
        world.watch(1)
        status, used = world.cache.status(), sum(path.stat().st_blocks * 512 for path in world.disk.rglob("*"))
        assert status.clients == len(KINDS) + 1, status
        assert used <= DISK_BYTES, f"the disk tier takes {used} bytes"
        assert all(tier.details["damaged_chunks"] for tier in status.tiers[1:]), f"no damage was met: {status}"
        assert any(tier.expired_chunks for tier in status.tiers), f"nothing expired: {status}"
        assert all(tier.healthy for tier in status.tiers), status

    third = max(len(world.samples) // 3, 1)
    early, late = (
        [median(column) for column in zip(*part, strict=True)]
        for part in (world.samples[:third], world.samples[-third:])
    )
    requests, tokens = (
        sum(sum(getattr(client, name)) for client in world.clients) for name in ("requests", "hit_tokens")
    )
    print(f"{counts.total()} faults: {dict(counts)}. Hits resumed within {slowest:.1f} s.")
    print(f"{requests:,} requests; the bytes of {tokens:,} tokens were checked. No hang, and no hold left.")
    print(f"The server's last life: {status.counters}")
    print(
        f"In the second half: {early[0] / 2**20:.1f} to {late[0] / 2**20:.1f} MiB, "
        f"{early[2]:g} to {late[2]:g} connections, {early[1]:g} to {late[1]:g} other descriptors."
    )
    most_growth = MOST_GROWTH_BYTES if minutes >= FULL_MINUTES else MOST_GROWTH_WHILE_WARMING_BYTES
    assert late[0] - early[0] <= most_growth, "the server's memory grows"
    assert late[1] - early[1] <= MOST_MORE_DESCRIPTORS, "the server's descriptors grow"
    assert late[2] <= MOST_CONNECTIONS, "the server keeps more connections than it can use"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=FULL_MINUTES)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
