"""An engine that starts before its server, and a server that gains a tier under it."""

import json
import signal
from itertools import count

from vllm_process import Served, prompt, transfer

import kvplug
from kvplug.testing import wait_until


def test_it_starts_without_its_server_and_serves_through_a_reload(server, tmp_path):
    server.stop(signal.SIGKILL)
    flags = "--kv-transfer-config", json.dumps(transfer({**server.config, "require_server": False}))
    with Served(tmp_path / "log", *flags) as engine:

        def ask_afresh(tokens):
            engine.forget()
            return engine.ask(tokens, max_tokens=2)

        cold = ask_afresh(first := prompt(300))
        assert (cold.cached, "starting without the server" in engine.log.read_text()) == (0, True)

        server.start()
        with kvplug.Cache({**server.config, "connect_seconds": 60}) as cache:
            wait_until(lambda: cache.status().clients == 3)  # the worker, the scheduler and this test
            assert ask_afresh(first).cached == 0
            wait_until(lambda: cache.status().tiers[0].chunks)
            loaded = ask_afresh(first)
            assert (loaded.cached, loaded.equals(cold)) == (256, True)

            config = json.loads(server.config_file.read_text())
            config["tiers"].append({"type": "disk", "path": str(tmp_path / "disk"), "size": "1GiB"})
            server.config_file.write_text(json.dumps(config))
            server.process.send_signal(signal.SIGHUP)
            for requests in count():
                has_disk = len(cache.status().tiers) == 2
                loaded = ask_afresh(first)
                assert (loaded.cached, loaded.equals(cold), requests < 100) == (256, True, True)
                if has_disk:
                    break
            assert "disk" not in cache.status().counters.hit_tokens_by_tier

            computed = ask_afresh(second := prompt(300, seed=1))
            wait_until(lambda: cache.status().tiers[1].stored_chunks)
            cache.flush()
            cache.clear(tier="cpu")
            loaded = ask_afresh(second)
            assert (loaded.cached, loaded.equals(computed)) == (256, True)
