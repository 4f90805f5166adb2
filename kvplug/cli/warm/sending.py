"""Sends prompts on several threads, and counts what became of them."""

import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from kvplug.cli.warm.endpoint import Endpoint, RequestError, Tokens
from kvplug.cli.warm.prompts import Prompt

MAX_ENGINE_FAILURES_IN_A_ROW = 10
# These statuses are about one prompt, so the next prompt may well succeed.
_PROMPT_REFUSED = (400, 413, 422)


class Failure(msgspec.Struct):
    line: int
    error: str


class Summary(msgspec.Struct, kw_only=True):
    url: str
    model: str | None
    prompts: int
    warmed: int = 0
    failed: int = 0
    unfinished: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    """None if no reply reported cached tokens."""
    seconds: float = 0
    stopped: Literal["interrupted", "engine_failing"] | None = None
    failures: list[Failure] = []


def send_all(
    endpoint: Endpoint,
    prompts: Sequence[Prompt],
    defaults: Mapping[str, Any],
    concurrency: int,
    show_progress: Callable[[Summary], None],
) -> Summary:
    """`defaults` are fields for the prompts that lack them. Ctrl-C ends it at once, with the counts so far."""
    summary = Summary(url=endpoint.url, model=defaults.get("model"), prompts=len(prompts))
    results: queue.SimpleQueue[tuple[Prompt, Tokens | BaseException]] = queue.SimpleQueue()

    def send(prompt: Prompt) -> None:
        try:
            results.put((prompt, endpoint.prefill({**defaults, **prompt.fields})))
        except BaseException as error:  # noqa: BLE001  The main thread counts it, or raises it.
            results.put((prompt, error))

    began, started, failures_in_a_row = time.monotonic(), 0, 0
    try:
        for finished in range(len(prompts)):
            while started < min(finished + concurrency, len(prompts)):
                # Daemons, unlike an executor's threads, let the process exit while requests are under way.
                threading.Thread(target=send, args=[prompts[started]], daemon=True).start()
                started += 1
            prompt, result = results.get()
            _count(summary, prompt, result)
            show_progress(summary)
            is_engine_failure = isinstance(result, RequestError) and result.status not in _PROMPT_REFUSED
            failures_in_a_row = failures_in_a_row + 1 if is_engine_failure else 0
            if failures_in_a_row == MAX_ENGINE_FAILURES_IN_A_ROW:
                summary.stopped = "engine_failing"
                break
    except KeyboardInterrupt:
        summary.stopped = "interrupted"
    summary.unfinished = summary.prompts - summary.warmed - summary.failed
    summary.seconds = round(time.monotonic() - began, 3)
    summary.failures.sort(key=lambda failure: failure.line)
    return summary


def _count(summary: Summary, prompt: Prompt, result: Tokens | BaseException) -> None:
    if isinstance(result, RequestError):
        summary.failed += 1
        summary.failures.append(Failure(prompt.line, str(result)))
    elif isinstance(result, BaseException):
        raise result
    else:
        summary.warmed += 1
        summary.prompt_tokens += result.prompt_tokens
        if result.cached_tokens is not None:
            summary.cached_tokens = (summary.cached_tokens or 0) + result.cached_tokens
