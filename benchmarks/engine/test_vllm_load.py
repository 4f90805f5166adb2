"""`make bench-engines`: real vLLM under a burst, and over a tier that is slower than its prefill."""

import random
import time
from statistics import median

import pytest
from targets import check
from vllm_process import Offline, arguments, generate, prompt, transfer

from kvplug.testing import MockTier


def forget(llm):
    """Lets the saves end, and then empties vLLM's own cache."""
    while llm.llm_engine.engine_core.engine_core.scheduler.has_requests():
        llm.llm_engine.step()
    assert llm.reset_prefix_cache()


def timed(llm, prompts, tokens=8):
    forget(llm)
    began = time.perf_counter()
    answers = generate(llm, prompts, tokens)
    return time.perf_counter() - began, answers


@pytest.mark.parametrize(("model", "ranks"), [("llama", 1), ("llama", 2), ("gemma3", 1)])
def test_a_burst_from_disk(tmp_path, monkeypatch, model, ranks):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    tiers = [{"type": "cpu", "size": "24MiB"}, {"type": "disk", "path": str(tmp_path), "size": "2GiB"}]
    prompts = [prompt(length, seed) for seed, length in enumerate(random.Random(0).choices(range(300, 3900), k=40))]
    settings = {"max_num_seqs": 2, "kv_cache_memory_bytes": 48 << 20, "tensor_parallel_size": ranks}
    with Offline(arguments(model, **settings, kv_transfer_config=transfer({"tiers": tiers}))) as llm:
        cold = [llm.call(timed, [each])[1][0] for each in prompts]
        singly = sum(llm.call(timed, [each])[1][0].cached for each in prompts)
        bursts = [llm.call(timed, prompts)[1] for _ in range(3)]
    assert all(ours.tokens == theirs.tokens for burst in bursts for ours, theirs in zip(burst, cold, strict=True))
    worst = min(sum(answer.cached for answer in burst) for burst in bursts)
    on_disk = sum(file.stat().st_size for file in tmp_path.rglob("*")) / (24 << 20)
    print(f"\nThe disk has {on_disk:.0f}x the pool")
    check(f"the share that loads of the {singly} tokens that load one by one", worst / singly, at_least=0.9)


@pytest.mark.parametrize("faults", [{"read": 2.0}, {"contains": 1.0, "read": 1.0}], ids=["reads", "probes and reads"])
def test_a_tier_far_slower_than_prefill(tmp_path, faults):
    tier, prompts = MockTier(tmp_path), [prompt(3000, seed) for seed in range(30)]
    config = transfer({"tiers": [{"type": "cpu", "size": "64MiB"}, tier.config]})
    with Offline(arguments("llama")) as plain, Offline(arguments("llama", kv_transfer_config=config)) as plugged:
        for each in prompts:
            plugged.call(timed, [each], 1)
        tier.misbehave(**faults)
        plugged.call(timed, prompts[:1], 1)  # from which it learns the tier's rate
        rounds = [[engine.call(timed, [each], 1) for engine in (plain, plugged)] for each in prompts[1:22]]
        tier.misbehave()
    own, ours = ([seconds for seconds, _ in column] for column in zip(*rounds, strict=True))
    print(
        f"\n{median(ours) * 1e3:.0f} ms, and {median(own) * 1e3:.0f} ms with no connector; "
        f"the slowest {max(ours) * 1e3:.0f} and {max(own) * 1e3:.0f} ms"
    )
    check("time against no connector", median(ours) / median(own), at_most=1.15)
