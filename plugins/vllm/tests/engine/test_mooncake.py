"""Engines on two hosts, each with a server of its own, and a real Mooncake Store between them."""

from mooncake_store import MooncakeStore
from vllm_process import Offline, arguments, prompt, transfer

import kvplug
from kvplug.testing import ServerProcess, assert_idle, wait_until


def test_two_engines_share_kv_until_the_master_is_killed(closing):
    store = closing(MooncakeStore())
    config = {"tiers": [{"type": "cpu", "size": "64MiB"}, store.config()]}
    servers = [closing(ServerProcess(config)) for _ in range(2)]
    engines = [closing(Offline(arguments("llama", kv_transfer_config=transfer(each.config)))) for each in servers]
    caches = [closing(kvplug.Cache(server.config)) for server in servers]

    def store_from(writer, seed):
        """Gives the cold answer, once its four chunks are in the store."""
        written = caches[writer].status().tiers[1].stored_chunks
        cold = engines[writer].ask(prompt(1100, seed))
        wait_until(lambda: caches[writer].status().tiers[1].stored_chunks == written + 4)
        return cold

    for writer, reader in (0, 1), (1, 0):
        cold, loaded = store_from(writer, seed=writer), engines[reader].ask(prompt(1100, seed=writer))
        assert (cold.cached, loaded.cached, loaded.equals(cold)) == (0, 1024, True)
        status = caches[reader].status()
        assert (status.tiers[1].details["read_chunks"], status.faults) == (4, {})

    cold = store_from(0, seed=2)
    store.master.kill()
    computed = engines[1].ask(prompt(1100, seed=2))
    assert (computed.cached, computed.equals(cold)) == (0, True)
    for cache in caches:
        assert_idle(cache)
