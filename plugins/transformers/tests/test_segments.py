"""Documents in any order, on tiny random models."""

from itertools import pairwise
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from tiny_models import tiny

import kvplug
from kvplug.client.copiers import Copy
from kvplug.testing import assert_idle
from kvplug_transformers import CachedGenerator
from kvplug_transformers.tensors import CACHE_ARGUMENT

_numbers = torch.Generator().manual_seed(0)
SYSTEM, A, B, C, QUESTION = (torch.randint(1, 128, (n,), generator=_numbers) for n in (10, 70, 40, 50, 5))
SCORED = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
ROPE = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = {**ROPE, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MOVABLE = {
    "llama": ("llama", {}),
    "Llama 3 scaling": ("llama", {"rope_parameters": LLAMA_3}),
    "YaRN": ("llama", {"rope_parameters": {**ROPE, "rope_type": "yarn"}, "max_position_embeddings": 256}),
    "partial": ("phi", {"partial_rotary_factor": 0.5}),
    "interleaved": ("cohere", {"logit_scale": 1.0}),
    "partial and interleaved": ("glm", {"head_dim": 8}),
    "a layer without RoPE": ("smollm3", {"no_rope_layers": [1, 0]}),
    "sliding window": ("mistral", {}),
    "two kinds of RoPE": ("gemma3_text", {}),
    "ALiBi": ("bloom", {}),
}


def prompt(*documents, system=SYSTEM, question=QUESTION):
    ends = torch.tensor([len(part) for part in (system, *documents)]).cumsum(0).tolist()
    return torch.cat([system, *documents, question])[None], list(pairwise(ends))


def error(generator, ids, segments=None, salt=None, **arguments):
    """How far one call's log-probabilities are from the model's own."""
    cold = generator.model.generate(ids, **SCORED, **arguments)
    ours = generator.generate(ids, segments=segments, salt=salt, **SCORED, **arguments)
    return (torch.cat(cold.logits).log_softmax(-1) - torch.cat(ours.logits).log_softmax(-1)).abs().max()


def counts(generator):
    """The tokens that were reused exactly, and approximately."""
    return generator.reused_tokens - generator.approximate_tokens, generator.approximate_tokens


@pytest.fixture
def no_prefixes():
    """Its chunks are longer than any prompt here."""
    with kvplug.Cache({"chunk_tokens": 512, "tiers": [{"type": "cpu", "size": "16MiB"}]}) as cache:
        yield cache
        assert_idle(cache)


@pytest.mark.parametrize("kind", MOVABLE)
def test_the_stored_order_gives_the_cold_runs_log_probabilities(no_prefixes, kind):
    family, settings = MOVABLE[kind]
    generator = CachedGenerator(tiny(family, **settings), no_prefixes)
    for approximate in (0, 160 - 3 * 16):
        assert error(generator, *prompt(A, B, C)) < 1e-3
        assert (counts(generator), generator.segments_not_used) == ((0, approximate), None)


@pytest.mark.parametrize("kind", MOVABLE)
def test_a_new_order_gives_the_cold_runs_kv_where_no_context_enters(no_prefixes, kind):
    """That is in the first layer, which shows whether keys are rotated rightly. Later layers are approximate."""
    family, settings = MOVABLE[kind]
    generator = CachedGenerator(tiny(family, **settings), no_prefixes)
    error(generator, *prompt(A, B, C))
    ids, segments = prompt(C, A, B)
    cold, ours = transformers.DynamicCache(), generator.generate(ids, segments=segments, **SCORED).past_key_values
    generator.model(ids, **{CACHE_ARGUMENT: cold})
    assert counts(generator) == (0, 160 - 3 * 16)
    for part in ("keys", "values"):
        found = getattr(ours.layers[0], part)[:, :, : ids.shape[1]]
        torch.testing.assert_close(found, getattr(cold.layers[0], part), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("kind", "passes"), [("llama", 2), ("partial", 2), ("sliding window", 4), ("ALiBi", 4)])
def test_short_gaps_take_one_pass_where_the_model_allows_and_give_the_same(no_prefixes, monkeypatch, kind, passes):
    family, settings = MOVABLE[kind]
    generator, calls = CachedGenerator(tiny(family, **settings), no_prefixes), []
    error(generator, *prompt(A, B, C))
    generator.model.register_forward_hook(lambda *_: calls.append(None))

    def logits():
        ids, segments = prompt(C, A, B)
        return generator.generate(ids, segments=segments, **{**SCORED, "max_new_tokens": 1}).logits[0]

    at_once = logits()
    assert len(calls) == passes
    monkeypatch.setattr("kvplug_transformers.gaps.MAX_TOKENS_IN_ONE_PASS", 0)
    torch.testing.assert_close(logits(), at_once, atol=1e-4, rtol=0)
    assert len(calls) == passes + 4


def test_an_exact_call_after_a_blended_one_is_exact(cache):
    generator = CachedGenerator(tiny(), cache)
    error(generator, *prompt(A, B, C))
    ids, segments = prompt(C, A, B)
    assert error(generator, ids, segments) > 0.1
    assert error(generator, ids) < 1e-3
    # The first approximate token was the 27th.
    assert counts(generator) == (16, 0)


def test_cached_and_new_segments_mix(no_prefixes):
    generator, (ids, segments) = CachedGenerator(tiny(), no_prefixes), prompt(A, B, C)
    error(generator, ids, segments[::2])
    for approximate in (120 - 2 * 16, 160 - 3 * 16):
        assert error(generator, ids, segments) < 1e-3
        assert counts(generator) == (0, approximate)


def test_a_document_may_come_twice_and_may_begin_or_end_the_prompt(no_prefixes):
    generator = CachedGenerator(tiny(), no_prefixes)
    error(generator, *prompt(A, A))
    error(generator, *prompt(A, A, system=SYSTEM[:0], question=QUESTION[:0]))
    assert counts(generator) == (0, 140 - 2 * 16 - 1)


def test_the_exact_prefix_comes_first(cache):
    generator = CachedGenerator(tiny(), cache)
    error(generator, *prompt(A, B))
    error(generator, *prompt(C, A))
    assert error(generator, *prompt(A, B, question=C)) < 1e-3
    assert counts(generator) == (112, 8)
    error(generator, *prompt(A, C))
    assert counts(generator) == (80, 50 - 16)


@pytest.mark.parametrize(("recomputed", "approximate"), [(0, 110), (45, 25), (70, 0)])
def test_the_setting_says_how_much_is_recomputed(recomputed, approximate):
    tiers = [{"type": "cpu", "size": "4MiB"}]
    with kvplug.Cache({"tiers": tiers, "segment_recompute_tokens": recomputed}) as cache:
        generator = CachedGenerator(tiny(), cache)
        assert max(error(generator, *prompt(A, B)) for _ in range(2)) < 1e-3
        assert counts(generator) == (0, approximate)


def test_only_a_call_that_asks_with_the_same_salt_gets_segments(no_prefixes):
    generator, (ids, segments), found = CachedGenerator(tiny(), no_prefixes), prompt(A), []
    for asked, salt in ((segments, "a"), (segments, "b"), (None, "a"), ([], "a"), (segments, "a")):
        error(generator, ids, asked, salt)
        found.append(generator.reused_tokens)
    assert found == [0, 0, 0, 0, 70 - 16]


def test_a_failed_load_becomes_a_gap(no_prefixes, monkeypatch):
    generator, run = CachedGenerator(tiny(), no_prefixes), Copy.run
    error(generator, *prompt(A, B, C))
    # Only A takes two chunks.
    monkeypatch.setattr(Copy, "run", lambda copy, *more: 1 / 0 if len(copy.blocks) == 2 else run(copy, *more))
    assert error(generator, *prompt(A, B, C)) < 1e-3
    assert (counts(generator), no_prefixes.faults) == ((0, 90 - 2 * 16), {"retrieve": 1})


def test_beams_and_a_streamer(no_prefixes):
    generator, (ids, segments), streamed = CachedGenerator(tiny(), no_prefixes), prompt(A, B), []
    assert max(error(generator, ids, segments, num_beams=3) for _ in range(2)) < 1e-3
    assert counts(generator) == (0, 110 - 2 * 16)
    streamer = SimpleNamespace(put=lambda tokens: streamed.extend(tokens.flatten().tolist()), end=lambda: None)
    output = generator.generate(ids, segments=segments, max_new_tokens=3, streamer=streamer)
    assert streamed == output[0].tolist()


def test_each_lora_has_its_own_segments(no_prefixes):
    lora = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    generator = CachedGenerator(model := peft.get_peft_model(tiny(), lora).eval(), no_prefixes)
    assert max(error(generator, *prompt(A)) for _ in range(2)) < 1e-3
    assert counts(generator) == (0, 70 - 16)
    with model.disable_adapter():
        assert error(generator, *prompt(A)) < 1e-3
    assert counts(generator) == (0, 0)


@pytest.mark.parametrize(("segments", "message"), [([(0, 30), (29, 50)], "overlap"), ([(0, 86)], "out of range")])
def test_bad_segments_are_refused(cache, segments, message):
    with pytest.raises(kvplug.InputError, match=message):
        CachedGenerator(tiny(), cache).generate(prompt(A)[0], segments=segments, max_new_tokens=1)


def failing_in_the_check(failure):
    def refuse_skips(_, __, arguments):
        positions = arguments.get("position_ids")
        if positions is not None and (positions.diff() > 1).any():
            raise failure

    model = tiny()
    model.register_forward_pre_hook(refuse_skips, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: tiny("gpt2"), "depend on their position"),
        (lambda: tiny("deepseek_v2"), "cannot move KV"),
        (lambda: failing_in_the_check(IndexError("too far")), "IndexError: too far"),
        (lambda: failing_in_the_check(AssertionError("too far")), "AssertionError: too far"),
        (lambda: failing_in_the_check(torch.cuda.OutOfMemoryError()), "no memory"),
    ],
    ids=["GPT-2", "MLA", "IndexError", "AssertionError", "out of memory"],
)
def test_a_model_that_fails_the_check_is_computed_exactly(cache, caplog, model, reason):
    generator = CachedGenerator(model(), cache)
    for documents, exact in (((A, B), 0), ((B, A), 0), ((B, A), 112)):
        assert error(generator, *prompt(*documents)) < 1e-3
        assert counts(generator) == (exact, 0)
        assert reason in generator.segments_not_used
    assert caplog.text.count(reason) == 1
    error(generator, prompt(A)[0])
    assert generator.segments_not_used is None


def test_a_pool_too_small_for_segments_is_a_reason_too():
    with kvplug.Cache({"chunk_tokens": 1, "tiers": [{"type": "cpu", "size": "8KiB"}]}) as cache:
        assert error(generator := CachedGenerator(tiny(), cache), *prompt(A)) < 1e-3
        assert "pool" in generator.segments_not_used


def test_a_call_that_runs_without_the_cache_says_so(cache):
    assert error(generator := CachedGenerator(tiny(), cache), *prompt(A), use_cache=False) < 1e-3
    assert "use_cache=False" in generator.segments_not_used
