"""A prefill engine and a decode engine, joined by vLLM's NixlConnector, with the flags that `launch-args` prints."""

import json
import subprocess
import time

import pytest
from vllm_hosts import FIRST, SECOND, SecondHost, network
from vllm_process import MODELS, Served, prompt

import kvplug
from kvplug.testing import MockTier, ServerProcess, wait_until

LOOKUP_SECONDS = 20
# UCX looks for devices in /sys, which shows the network namespace that it was mounted in.
OWN_SYSFS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]


def start(folder, server, role=None, host=FIRST, enter=(), **env):
    command = [
        "kvplug",
        "launch-args",
        "vllm",
        "--json",
        "--config",
        server.config_file,
        *["--role", role] * bool(role),
    ]
    flags = json.loads(subprocess.check_output(command))
    env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "wire", "VLLM_NIXL_SIDE_CHANNEL_HOST": host, **network(host), **env}
    log, model = folder / f"{role}.log", str(MODELS / "llama")
    return Served(log, *flags, "--skip-tokenizer-init", model=model, env=env, host=host, enter=[*enter, *OWN_SYSFS])


def complete(engine, tokens, count, params=None):
    body = {"prompt": tokens, "max_tokens": count, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    reply = json.loads(engine.http("/v1/completions", {**body, "kv_transfer_params": params}))
    return reply["choices"][0]["token_ids"], reply["kv_transfer_params"]


def test_a_pair(closing, tmp_path):
    """The decoder is on a second host, with a server of its own. The servers share only a tier."""
    tier = MockTier(tmp_path / "tier")
    config = {"tiers": [{"type": "cpu", "size": "64MiB"}, tier.config], "lookup_seconds": LOOKUP_SECONDS}
    server, decoders_server, second = (
        closing(ServerProcess(config)),
        closing(ServerProcess(config)),
        closing(SecondHost()),
    )
    prefill = closing(start(tmp_path, server, "prefill"))
    decode = closing(start(tmp_path, decoders_server, "decode", SECOND, second.enter))
    plain = closing(start(tmp_path, server, VLLM_KV_CACHE_LAYOUT="LBHNC"))
    cache = closing(kvplug.Cache(decoders_server.config))

    def hand_over(tokens):
        return complete(prefill, tokens, 1, {"do_remote_decode": True})[1]

    def alone(tokens, count):
        plain.forget()
        return complete(plain, tokens, count, {"kvplug": {"load": False, "save": False}})[0]

    first_turn = prompt(300)
    answer, _ = complete(decode, first_turn, 250, hand_over(first_turn))
    assert answer == alone(first_turn, 250)
    wait_until(lambda: decode.metric("kvplug_saved_tokens") == 512)
    cache.flush()

    second_turn = first_turn + answer + prompt(20, seed=1)
    prefill.forget()
    decode.forget()
    assert complete(decode, second_turn, 8, hand_over(second_turn))[0] == alone(second_turn, 8)
    assert prefill.metric("kvplug_loaded_tokens") == 512, "with what the decoder generated"
    assert decode.metric("external_prefix_cache_hits") >= 300 + 569, "NIXL moved both prompts"
    plain.forget()
    complete(plain, second_turn, 1)
    assert plain.metric("kvplug_loaded_tokens") == 512

    params, lookups = hand_over(prompt(600, seed=2)), cache.status().counters.lookups
    cache.clear()
    tier.misbehave(contains="hang", read="hang", write="hang")
    began = time.monotonic()
    complete(decode, prompt(600, seed=2), 8, params)
    assert time.monotonic() - began < LOOKUP_SECONDS
    assert cache.status().counters.lookups == lookups
    tier.misbehave()


@pytest.mark.ci
def test_a_request_that_is_prefilled_elsewhere_is_saved_and_not_looked_up(standin, cache):
    engine, remote = standin(), {"do_remote_prefill": True}
    request = engine.add(prompt(300), params=remote)
    assert engine.scheduler.connector.get_num_new_matched_tokens(request, 0) == (0, False)
    engine.run()
    assert cache.status().counters.lookups == 0
    assert [engine.ask(prompt(300), params=remote), engine.ask(prompt(300))] == [0, 256]
