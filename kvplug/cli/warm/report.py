"""The progress bar and the summary of `kvplug warm`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from kvplug.cli.warm.sending import MAX_ENGINE_FAILURES_IN_A_ROW, Summary

_MAX_FAILURES_SHOWN = 10
_WHY_STOPPED = {
    "interrupted": "Interrupted",
    "engine_failing": f"Stopped, since the engine failed {MAX_ENGINE_FAILURES_IN_A_ROW} requests in a row",
}


@contextmanager
def progress_bar(prompts: int) -> Iterator[Callable[[Summary], None]]:
    """On standard error, and only if that is a terminal."""
    console = Console(stderr=True)
    columns = "Warming", BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=prompts)

        def show(summary: Summary) -> None:
            counts = f"{summary.prompt_tokens:,} tokens" + (f", {summary.failed:,} failed" if summary.failed else "")
            progress.update(task, completed=summary.warmed + summary.failed, description=counts)

        yield show


def print_summary(summary: Summary) -> None:
    for failure in summary.failures[:_MAX_FAILURES_SHOWN]:
        print(f"line {failure.line}: {failure.error}", file=sys.stderr)
    if summary.failed > _MAX_FAILURES_SHOWN:
        print(f"and {summary.failed - _MAX_FAILURES_SHOWN:,} more; --json lists them all", file=sys.stderr)

    failed = f"; {summary.failed:,} failed" if summary.failed else ""
    print(f"Warmed {summary.warmed:,} of {summary.prompts:,} prompts in {summary.seconds:.1f} s{failed}.")
    if summary.stopped:
        print(f"{_WHY_STOPPED[summary.stopped]}. Unfinished prompts: {summary.unfinished:,}.")
    if summary.cached_tokens is not None:
        print(f"Sent {summary.prompt_tokens:,} tokens, of which {summary.cached_tokens:,} were already cached.")
    elif summary.warmed:
        print(f"Sent {summary.prompt_tokens:,} tokens. The engine reported none as already cached.")
        print("vLLM reports that with --enable-prompt-tokens-details, and SGLang with --enable-cache-report.")
