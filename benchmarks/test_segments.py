"""Four documents in a new order, with SmolLM2 in float32 through transformers: what is gained, and what is lost."""

import copy
import functools
import statistics
import time
from contextlib import contextmanager

import documents
import pytest
import torch
import transformers
from targets import check

import kvplug
from kvplug_transformers import CachedGenerator
from kvplug_transformers.demo import DEFAULT_MODEL
from kvplug_transformers.tensors import CACHE_ARGUMENT

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@contextmanager
def generator_that_has_seen(model, tokenizer, texts, **config):
    """The documents were in one earlier prompt, in another order."""
    with kvplug.Cache({"tiers": [{"type": "cpu", "size": "256MiB"}], **config}) as cache:
        generator = CachedGenerator(model, cache, revision="benchmark")
        tokens, segments = documents.context(tokenizer, texts)
        generate(generator, tokens, segments=segments)
        yield generator


def generate(source, tokens, new_tokens=1, **arguments):
    ids = torch.tensor([tokens])
    return source.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **arguments)


def test_the_first_token(benchmark, report, model, tokenizer):
    texts, facts = documents.generate(tokenizer, 0, alike=False)
    tokens, segments = documents.context(tokenizer, texts, documents.NEW_ORDER)
    tokens += documents.question(tokenizer, facts[0])[0]
    cold_seconds = []

    def cold():
        began = time.perf_counter()
        generate(model, tokens)
        cold_seconds.append(time.perf_counter() - began)

    with generator_that_has_seen(model, tokenizer, texts) as generator:
        benchmark.pedantic(lambda: generate(generator, tokens, segments=segments), setup=cold, rounds=5)
        assert generator.reused_tokens == generator.approximate_tokens == sum(map(len, texts)) - 4 * 16
    ours, floor = benchmark.stats.stats.median, statistics.median(cold_seconds)
    report("{ours:.2f} s, and {cold:.2f} s cold, for {tokens} tokens", ours=ours, cold=floor, tokens=len(tokens))
    check("times sooner than cold", floor / ours, at_least=4)


@pytest.fixture(scope="module")
def full_prefill(model, tokenizer):
    """For each question of a set, the logits along its true answer. The questions share the documents' prefill."""

    @functools.cache
    @torch.no_grad()
    def full_prefill(seed, alike):
        texts, facts = documents.generate(tokenizer, seed, alike=alike)
        tokens, _ = documents.context(tokenizer, texts, documents.NEW_ORDER)
        state, logits = transformers.DynamicCache(config=model.config), []
        model(torch.tensor([tokens]), logits_to_keep=1, **{CACHE_ARGUMENT: state})
        for rest, answer in (documents.question(tokenizer, fact) for fact in facts):
            output = model(torch.tensor([rest + answer[:-1]]), **{CACHE_ARGUMENT: copy.deepcopy(state)})
            logits.append(output.logits[0, -len(answer) :])
        return logits

    return full_prefill


def blended_logits(generator, tokens, segments, answer):
    """The logits are recorded before each token is forced to be the true one."""
    output = generate(
        generator,
        tokens,
        len(answer),
        segments=segments,
        prefix_allowed_tokens_fn=lambda _, so_far: [answer[len(so_far) - len(tokens)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert output.sequences[0, len(tokens) :].tolist() == answer
    return torch.cat(output.logits)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    ("kind", "recomputed"), [("distinct", 16), ("look-alike", 16), ("look-alike", 64), ("look-alike", 128)]
)
def test_quality(benchmark, report, model, tokenizer, full_prefill, kind, recomputed):
    alike, results, computed = kind == "look-alike", [], []

    def ask_all():
        for seed in range(4 if alike else 2):
            texts, facts = documents.generate(tokenizer, seed, alike=alike)
            tokens, segments = documents.context(tokenizer, texts, documents.NEW_ORDER)
            with generator_that_has_seen(model, tokenizer, texts, segment_recompute_tokens=recomputed) as generator:
                for fact, exact in zip(facts, full_prefill(seed, alike), strict=True):
                    rest, answer = documents.question(tokenizer, fact)
                    results.append((answer, exact, blended_logits(generator, tokens + rest, segments, answer)))
                    assert generator.approximate_tokens == sum(map(len, texts)) - 4 * recomputed
                    computed.append(1 - generator.reused_tokens / len(tokens + rest))

    benchmark.pedantic(ask_all, rounds=1)
    answers, exact, blended = zip(*results, strict=True)
    # Greedy decoding completes the fact just if each of its tokens is the likeliest.
    was_right, is_right = (
        [logits.argmax(-1).tolist() == answer for logits, answer in zip(each, answers, strict=True)]
        for each in (exact, blended)
    )
    exact, blended = (torch.cat(each).log_softmax(-1) for each in (exact, blended))
    kl = float((exact.exp() * (exact - blended)).sum(-1).mean())
    lost = sum(before and not after for before, after in zip(was_right, is_right, strict=True))
    report(
        "KL {kl:.3f}, top-1 {agreement:.0%}; {right} of {questions} right, and {right_exact} after a full prefill "
        "({lost} lost, {gained} gained); {computed:.0%} of the prompt computed",
        kl=kl,
        agreement=float((exact.argmax(-1) == blended.argmax(-1)).float().mean()),
        right=sum(is_right),
        right_exact=sum(was_right),
        lost=lost,
        gained=sum(after and not before for before, after in zip(was_right, is_right, strict=True)),
        questions=len(answers),
        computed=statistics.mean(computed),
    )
    if not alike:  # the figures for look-alike documents are published, and have no target
        check("KL from a full prefill", kl, at_most=0.05)
        check(f"right answers lost, of {len(answers)}", lost, at_most=2)
