"""Masters, data nodes and client processes that stop or die."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from mooncake_store import MooncakeStore

import kvplug
from kvplug.testing import MockEngine, MockRequest, assert_idle, wait_until

REQUEST = MockRequest(range(64))
KEYS = [bytes([number]) for number in range(16)]


def client_processes(parent="self"):
    children = " ".join(path.read_text() for path in Path(f"/proc/{parent}/task").glob("*/children")).split()
    return [int(child) for child in children if b"program.py" in command_line(child)]


def command_line(process):
    """Empty once it has ended."""
    try:
        return Path(f"/proc/{process}/cmdline").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""


def saved(cache):
    engine = MockEngine(cache, blocks=512)
    engine.save(REQUEST), cache.flush(), cache.clear(tier="cpu")
    return engine


def test_nothing_lands_in_the_pool_when_a_stopped_node_resumes(store, settings, open_tier, give_pool):
    pool = give_pool(tier := open_tier(settings, timeout_seconds=2))
    pool[: 2**24] = stored = random.Random(0).randbytes(2**24)
    first_half, second_half = ([[pool[start + n * 2**20 :][: 2**20]] for n in range(16)] for start in (0, 2**24))
    assert all(tier.write(KEYS, first_half))
    with store.nodes[0].paused():
        with pytest.raises(kvplug.UnavailableError, match="no answer to 'get'"):
            tier.read(KEYS, first_half)
        assert client_processes() == []
        pool[: 2**24] = next_owners = b"\xa5" * 2**24
    assert tier.read(KEYS, second_half) == [2**20] * 16
    assert (pool[: 2**24] == next_owners, pool[2**24 :] == stored) == (True, True)


@pytest.mark.usefixtures("no_copies")
def test_a_stopped_node_costs_a_miss_and_harms_no_other_prompt(store, settings, open_cache):
    cache = open_cache(settings, timeout_seconds=2)
    engine, whole_pool = saved(cache), MockRequest(range(1000, 1000 + 256 * 8))
    with store.nodes[0].paused():
        assert engine.load(REQUEST) == 0
        assert_idle(cache)
        assert engine.save(whole_pool) == 2048  # so it has the pages of the failed read
    time.sleep(0.5)  # for any late bytes to arrive
    cache.flush()
    assert engine.load(whole_pool) == 2048  # which raises on a wrong byte
    wait_until(lambda: engine.load(REQUEST) == 64, 30)


def test_a_killed_master_or_node_costs_only_misses(open_cache, cleanup, caplog):
    store = cleanup.enter_context(MooncakeStore(size="16MB"))
    cache = open_cache(store.config())
    engine, other = saved(cache), MockRequest([1] * 16)
    store.master.kill()
    assert (engine.load(REQUEST), engine.save(other), engine.load(other)) == (0, 16, 16)
    wait_until(lambda: not cache.status().tiers[1].healthy)
    late = open_cache(store.config())
    assert "is down, and will be tried again" in caplog.text

    store.master.start()
    wait_until(store.master.data_nodes, 30)
    reader = MockEngine(late)
    wait_until(lambda: saved(cache) and reader.load(REQUEST) == 64, 30)

    store.nodes[0].kill()
    assert engine.load(REQUEST) == 0


def test_a_stopped_master_fails_calls_and_keeps_its_values(store, settings, open_tier, caplog):
    tier = open_tier(settings, timeout_seconds=1)
    wait_until(lambda: answer(lambda: tier.write(KEYS[:1], [[memoryview(b"value")]])), 30)
    with store.master.paused():
        with pytest.raises(kvplug.UnavailableError, match="no answer to 'exist'"):
            tier.contains(KEYS[:1])
        late = open_tier(settings, timeout_seconds=0.5)
        assert "is down, and will be tried again" in caplog.text
    for each in tier, late:
        wait_until(lambda: answer(lambda: each.contains(KEYS[:1])) == [True], 30)  # noqa: B023


def answer(call):
    try:
        return call()
    except kvplug.UnavailableError:
        return None


def test_a_write_that_the_master_ignores_is_not_reported_as_kept(store, settings, open_tier):
    tier, value = open_tier(settings, timeout_seconds=1), [memoryview(b"value")]
    wait_until(lambda: answer(lambda: tier.write(KEYS[:1], [value])), 30)
    with store.nodes[0].paused(), pytest.raises(kvplug.UnavailableError, match="no answer to 'put'"):
        tier.write(KEYS[1:2], [value])
    # For the master, the killed process is still writing that key.
    assert open_tier(settings).write(KEYS[1:3], [value, value]) == [False, True]


def test_a_client_process_that_is_killed_is_replaced_and_close_leaves_nothing(settings, open_tier):
    descriptors = len(os.listdir("/proc/self/fd"))
    tier = open_tier(settings)
    tier.write(KEYS[:1], [[memoryview(b"value")]])
    os.kill(*client_processes(), signal.SIGKILL)
    wait_until(lambda: answer(lambda: tier.contains(KEYS[:1])) == [True])
    tier.close()
    with pytest.raises(kvplug.UnavailableError, match="closed"):
        tier.contains(KEYS)
    assert client_processes() == []
    wait_until(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)


def test_the_client_process_ends_with_a_killed_owner_even_if_it_is_stuck(settings):
    code = "import json, sys, kvplug; cache = kvplug.Cache(json.loads(sys.argv[1])); print(flush=True); input()"
    command = [sys.executable, "-c", code, json.dumps({"tiers": [{"type": "cpu", "size": "1MiB"}, settings]})]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        (client,) = client_processes(owner.pid)
        assert os.getpgid(client) != os.getpgid(owner.pid)  # so that a Ctrl-C does not reach it
        os.kill(client, signal.SIGSTOP)
        owner.kill()
    wait_until(lambda: not command_line(client))
