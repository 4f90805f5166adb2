"""What `kvplug demo` runs."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, pairwise
from typing import Any, TypeAlias

import torch
import transformers

import kvplug
from kvplug_transformers.generator import CachedGenerator

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_QUESTIONS = (
    "What does the import statement do?",
    "What is a relative import?",
    "What is __all__ used for?",
    "Which exception does a failed import raise?",
)
_NEW_ORDERS = ((2, 0, 3, 1), (3, 2, 1, 0))

_Ranges: TypeAlias = list[tuple[int, int]]


class _FirstTokenClock:
    """A streamer. `generate` gives it the prompt first, then each new token."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter() - self.began)

    def end(self) -> None:
        pass


def run(request: kvplug.Demo) -> Iterator[kvplug.DemoAnswer]:
    with kvplug.Cache(request.config) as cache:
        tokenizer, model = _load(request.model or DEFAULT_MODEL)
        document = _python_reference() if request.document is None else request.document
        document = tokenizer.decode(tokenizer.encode(document, add_special_tokens=False)[: request.document_tokens])
        generator = CachedGenerator(model, cache)
        # Neither side should pay for torch's first call.
        model.generate(_prompt(tokenizer, "", "Hello").to(model.device), max_new_tokens=2)

        def ask(question: str, prompt: torch.Tensor, segments: _Ranges | None = None) -> kvplug.DemoAnswer:
            prompt = prompt.to(model.device)
            _check_length(model, prompt.shape[1] + request.answer_tokens)
            expected, seconds_without = _timed(model.generate, prompt, request.answer_tokens)
            answer, seconds_with = _timed(partial(generator.generate, segments=segments), prompt, request.answer_tokens)
            return kvplug.DemoAnswer(
                question=question,
                answer=tokenizer.decode(answer, skip_special_tokens=True).strip(),
                prompt_tokens=prompt.shape[1],
                reused_tokens=generator.reused_tokens,
                seconds_with=seconds_with,
                seconds_without=seconds_without,
                agrees=answer == expected,
                scene="prefix" if segments is None else "segments",
                approximate_tokens=generator.approximate_tokens,
            )

        questions = request.questions or DEFAULT_QUESTIONS
        for question in questions:
            yield ask(question, _prompt(tokenizer, document, question))
        if request.segments:
            parts = _cut_in_four(tokenizer, document)
            # In their own order the parts are a cached prefix, so storing them as segments computes little.
            prompt, segments = _prompt_of_parts(tokenizer, parts, questions[0])
            prompt = prompt.to(model.device)
            generator.generate(prompt, attention_mask=torch.ones_like(prompt), segments=segments, max_new_tokens=1)
            for order, question in zip(_NEW_ORDERS, cycle(questions)):
                yield ask(question, *_prompt_of_parts(tokenizer, [parts[index] for index in order], question))


def _load(name: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # In 16 bits, rounding differs with how a prefill is split, and that alone can change an answer.
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise kvplug.InputError(f"cannot load the model {name!r}: {error}") from None
    return tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu")


def _python_reference() -> str:
    """A long text that every machine has: the language reference behind Python's `help`."""
    from pydoc_data.topics import topics

    return "\n".join([topics["import"], *(text for name, text in topics.items() if name != "import")])[:200_000]


def _prompt(tokenizer: Any, document: str, question: str) -> Any:
    text = f"{document}\n\n{question}"
    if tokenizer.chat_template is None:
        return tokenizer(f"{text}\n", return_tensors="pt")["input_ids"]
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def _cut_in_four(tokenizer: Any, document: str) -> list[list[int]]:
    """At the starts of paragraphs, where there are some nearby, so that each part makes sense by itself."""
    tokens = tokenizer.encode(document, add_special_tokens=False)
    starts = [at for at in range(2, len(tokens)) if tokenizer.decode(tokens[at - 2 : at]).endswith("\n\n")]
    cuts = []
    for even in (len(tokens) * quarter // 4 for quarter in (1, 2, 3)):
        distance, start = min(((abs(start - even), start) for start in starts), default=(0, even))
        cuts.append(start if distance < len(tokens) // 8 else even)
    return [tokens[start:end] for start, end in pairwise([0, *cuts, len(tokens)])]


def _prompt_of_parts(tokenizer: Any, parts: Sequence[list[int]], question: str) -> tuple[torch.Tensor, _Ranges]:
    """Joined as tokens, since text that is joined may be cut into other tokens."""
    one, other = (_prompt(tokenizer, document, question)[0].tolist() for document in "AB")
    place = next(at for at, (first, second) in enumerate(zip(one, other, strict=False)) if first != second)
    tokens, segments = one[:place], []
    for part in filter(None, parts):
        segments.append((len(tokens), len(tokens) + len(part)))
        tokens += part
    return torch.tensor([tokens + one[place + 1 :]]), segments


def _check_length(model: Any, tokens: int) -> None:
    if tokens > (limit := getattr(model.config, "max_position_embeddings", tokens)):
        raise kvplug.InputError(f"the model takes {limit} tokens, not {tokens}: lower --document-tokens")


def _timed(generate: Callable[..., Any], prompt: torch.Tensor, tokens: int) -> tuple[list[int], float]:
    clock = _FirstTokenClock()
    mask = torch.ones_like(prompt)
    output = generate(prompt, attention_mask=mask, max_new_tokens=tokens, do_sample=False, num_beams=1, streamer=clock)
    return output[0, prompt.shape[1] :].tolist(), clock.times[1]
