"""`kvplug warm`."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvplug.cli.options import AsJson, print_json
from kvplug.cli.warm.prompts import Format, Prompt, read_prompts
from kvplug.core.errors import InputError, UnavailableError, checked_seconds

if TYPE_CHECKING:
    from kvplug.cli.warm.endpoint import Endpoint

_INTERRUPTED_EXIT_CODE = 130
_RETRY_SECONDS = 0.5
# No answer at all, or a proxy's answer while its engine is starting.
_NOT_UP_YET = (None, 502, 503, 504)


def warm(
    file: Annotated[Path, typer.Argument(help="JSON Lines, or text with a prompt on each line; - is standard input.")],
    url: Annotated[str, typer.Option(help="The engine's OpenAI endpoint, such as http://host:8000.")],
    model: Annotated[str | None, typer.Option(help="The served name; by default the engine's only model.")] = None,
    file_format: Annotated[Format, typer.Option("--format", help="How to read the file.")] = Format.AUTO,
    salt_env: Annotated[
        str | None, typer.Option(help="A variable that holds the cache_salt for prompts without their own.")
    ] = None,
    api_key_env: Annotated[str | None, typer.Option(help="A variable that holds the engine's API key.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=512, help="Requests under way at a time.")] = 4,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each answer.")] = 600,
    wait: Annotated[float, typer.Option(help="Seconds to wait for an engine that is still starting.")] = 0,
    retain: Annotated[
        float | None, typer.Option(help="Seconds to keep each prompt from eviction, in vLLM; 0 releases it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fill the cache: send a file of prompts through an engine, and ask for one token each."""
    # Imported late, so that other commands start without loading ssl and the progress bar.
    from kvplug.cli.warm.endpoint import Endpoint
    from kvplug.cli.warm.report import print_summary, progress_bar
    from kvplug.cli.warm.sending import send_all

    if not checked_seconds("--timeout", timeout):
        raise InputError("--timeout must be more than 0")
    checked_seconds("--wait", wait)
    defaults = {} if salt_env is None else {"cache_salt": _secret_from("--salt-env", salt_env)}
    api_key = None if api_key_env is None else _secret_from("--api-key-env", api_key_env).strip()
    endpoint = Endpoint(url, api_key, timeout)
    prompts = read_prompts(file, file_format)
    if retain is not None:
        prompts = [_retained(prompt, checked_seconds("--retain", retain)) for prompt in prompts]

    served = _served_models(endpoint, wait)
    if model or not all("model" in prompt.fields for prompt in prompts):
        defaults["model"] = model or _only_model(endpoint, served)
    with progress_bar(len(prompts)) as show_progress:
        summary = send_all(endpoint, prompts, defaults, concurrency, show_progress)
    (print_json if as_json else print_summary)(summary)
    if summary.stopped == "interrupted":
        raise typer.Exit(_INTERRUPTED_EXIT_CODE)
    if summary.failed:
        raise typer.Exit(1)


def _retained(prompt: Prompt, seconds: float) -> Prompt:
    """Adds `retain_seconds` to a prompt.

    Options in the prompt's line take precedence, even its own `retain_seconds`.
    """
    params = prompt.fields.get("kv_transfer_params") or {}
    if not (isinstance(params, dict) and isinstance(options := params.get("kvplug") or {}, dict)):
        raise InputError(f"line {prompt.line}: for --retain, kv_transfer_params and its kvplug must be objects")
    params = {**params, "kvplug": {"retain_seconds": seconds, **options}}
    return Prompt(prompt.line, {**prompt.fields, "kv_transfer_params": params})


def _secret_from(flag: str, variable: str) -> str:
    if not (secret := os.environ.get(variable, "")).strip():
        # Without the name, in case the secret itself was given in its place.
        raise InputError(f"{flag} must name an environment variable that is set and not empty")
    return secret


def _served_models(endpoint: "Endpoint", wait_seconds: float) -> list[str]:
    """The endpoint's models, or nothing if it has no list. This also reveals a wrong address or API key early."""
    from kvplug.cli.warm.endpoint import RequestError

    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            return endpoint.models()
        except RequestError as error:
            if error.status in (404, 405, 501):
                return []
            if error.status not in _NOT_UP_YET or time.monotonic() >= deadline:
                raise UnavailableError(f"{endpoint.url}/models: {error}") from None
        time.sleep(_RETRY_SECONDS)


def _only_model(endpoint: "Endpoint", served: list[str]) -> str:
    if not served:
        raise InputError(f"{endpoint.url} lists no models; check --url, or name the model with --model")
    if len(served) > 1:
        raise InputError(f"{endpoint.url} serves {', '.join(served)}; choose one with --model")
    return served[0]
