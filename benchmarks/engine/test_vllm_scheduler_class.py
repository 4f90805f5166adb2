"""`make bench-engines`: what the scheduler class adds in real vLLM, with SmolLM2 in float32."""

import time
from statistics import median

import documents
import pytest
import transformers
import vllm_inside as inside
import vllm_late_copier as late
from targets import check
from vllm_process import SMOL, Offline, generate, prompt, transfer

SETTINGS = {
    "model": SMOL,
    "dtype": "float32",
    "max_model_len": 4096,
    "enforce_eager": True,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 1 << 29,
    "kv_transfer_config": transfer(),
    "scheduler_cls": "kvplug_vllm.Scheduler",
}


def first_token(llm, tokens, **options):
    """Its seconds, and how many tokens were not computed."""
    began = time.perf_counter()
    (answer,) = generate(llm, [tokens], 1, {"kvplug": options})
    return time.perf_counter() - began, answer.cached


@pytest.fixture(scope="module")
def engine():
    with Offline(SETTINGS) as engine:
        yield engine


def test_four_documents_in_a_new_order(engine):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    texts, facts = documents.generate(tokenizer, 0, alike=False)
    question, _ = documents.question(tokenizer, facts[0])
    tokens, segments = documents.context(tokenizer, texts)
    engine.call(first_token, tokens + question, segments=segments)
    engine.call(inside.finish_copies)

    tokens, segments = documents.context(tokenizer, texts, documents.NEW_ORDER)
    cold, ours = [], []
    for _ in range(3):
        for rounds, options in (cold, {"load": False, "save": False}), (ours, {"segments": segments}):
            engine.forget()
            rounds.append(engine.call(first_token, tokens + question, **options))
    assert [cached for _, cached in cold + ours] == [0] * 3 + [sum(map(len, texts)) - 4 * 16] * 3
    cold, ours = (median(seconds for seconds, _ in rounds) for rounds in (cold, ours))
    print(f"\n{ours:.2f} s, and {cold:.2f} s cold, for {len(tokens)} tokens")
    check("times sooner than cold", cold / ours, at_least=4)


def test_a_copy_as_slow_as_the_compute(engine):
    tokens = prompt(512 + 200)
    engine.call(first_token, tokens)
    engine.call(inside.finish_copies)

    def seconds(*patches, **copier):
        engine.forget()
        if copier:
            engine.call(late.deliver_late, **copier)
        for patch in patches:
            engine.call(patch)
        taken, cached = engine.call(first_token, tokens)
        engine.call(inside.undo_patches)
        assert cached == 512
        return taken

    by_layer, whole = [], []
    for _ in range(5):
        compute = seconds()
        by_layer.append(seconds(seconds=compute) / compute)
        whole.append(seconds(inside.load_whole, seconds=compute) / compute)
    print(f"\nLoaded whole, it takes {median(whole):.2f}x the longer of copy and compute")
    check("time by layer, against the longer of copy and compute", median(by_layer), at_most=1.2)
