"""What `kvplug demo` runs."""

import time
from collections.abc import Callable, Iterator
from typing import Any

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

        for question in request.questions or DEFAULT_QUESTIONS:
            prompt = _prompt(tokenizer, document, question).to(model.device)
            _check_length(model, prompt.shape[1] + request.answer_tokens)
            expected, seconds_without = _timed(model.generate, prompt, request.answer_tokens)
            answer, seconds_with = _timed(generator.generate, prompt, request.answer_tokens)
            yield kvplug.DemoAnswer(
                question=question,
                answer=tokenizer.decode(answer, skip_special_tokens=True).strip(),
                prompt_tokens=prompt.shape[1],
                reused_tokens=generator.reused_tokens,
                seconds_with=seconds_with,
                seconds_without=seconds_without,
                agrees=answer == expected,
            )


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


def _check_length(model: Any, tokens: int) -> None:
    if tokens > (limit := getattr(model.config, "max_position_embeddings", tokens)):
        raise kvplug.InputError(f"the model takes {limit} tokens, not {tokens}: lower --document-tokens")


def _timed(generate: Callable[..., Any], prompt: torch.Tensor, tokens: int) -> tuple[list[int], float]:
    clock = _FirstTokenClock()
    mask = torch.ones_like(prompt)
    output = generate(prompt, attention_mask=mask, max_new_tokens=tokens, do_sample=False, num_beams=1, streamer=clock)
    return output[0, prompt.shape[1] :].tolist(), clock.times[1]
