"""An engine's OpenAI endpoint. Redirects are not followed, so the API key and the salts go only to the given URL."""

import json
import re
import ssl
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from kvplug.core.errors import InputError, UnavailableError

_Reply = TypeVar("_Reply")

# A line may be a recorded request. These fields would make the answer longer, or change the reply's form.
_ANSWER_FIELDS = {"best_of", "max_completion_tokens", "min_tokens", "n", "stream", "stream_options", "use_beam_search"}
_MAX_MESSAGE_CHARACTERS = 300
_SECRET_PIECE_CHARACTERS = 6


class RequestError(UnavailableError):
    """Its text holds no salt and no API key. `status` is None if the engine did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Tokens(msgspec.Struct):
    """A reply's `usage`."""

    prompt_tokens: int
    prompt_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Completion(msgspec.Struct):
    usage: Tokens


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class Endpoint:
    """Any thread may call it: each request has a connection of its own."""

    def __init__(self, url: str, api_key: str | None, timeout_seconds: float) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, port = (parts.hostname or "").encode("idna").decode(), parts.port
            is_valid = parts.scheme in ("http", "https") and bool(self._host) and _is_visible_ascii(parts.path)
        except ValueError:
            is_valid = False
        # These errors leave the URL out, since it may hold a password.
        if not is_valid or not _is_visible_ascii(self._host):
            raise InputError("--url must look like http://host:8000")
        if "@" in url or parts.query:
            raise InputError("--url takes no user, password or query; give an API key with --api-key-env")
        if api_key and not _is_visible_ascii(api_key):
            raise InputError("the API key must be ASCII, without spaces")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._port = port or (443 if self._tls else 80)
        self._root = re.sub(r"/v1(/(chat/)?completions|/models)?$", "", parts.path.rstrip("/")) + "/v1"
        self._api_key, self._timeout_seconds = api_key, timeout_seconds
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"

    def models(self) -> list[str]:
        return [_without_control_characters(model.id) for model in self._request("/models", None, _Models).data]

    def prefill(self, fields: Mapping[str, Any]) -> Tokens:
        """Has the engine compute the prompt, and answer with one token."""
        body = {name: value for name, value in fields.items() if name not in _ANSWER_FIELDS} | {"max_tokens": 1}
        return self._request("/chat/completions" if "messages" in body else "/completions", body, _Completion).usage

    def _request(self, path: str, body: Mapping[str, Any] | None, reply_type: type[_Reply]) -> _Reply:
        secrets = [secret for secret in (self._api_key, (body or {}).get("cache_salt")) if secret]
        try:
            status, reply = self._exchange(path, body)
        except TimeoutError:
            raise RequestError(f"no answer within {self._timeout_seconds:g} s") from None
        except (OSError, HTTPException) as error:
            raise RequestError(f"no answer: {_safe_to_show(str(error), secrets)}") from None
        if status != HTTPStatus.OK:
            is_denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
            advice = "; give the engine's API key with --api-key-env" if is_denied else ""
            raise RequestError(f"HTTP {status}: {_safe_to_show(_message_in(reply), secrets)}{advice}", status)
        try:
            return msgspec.json.decode(reply, type=reply_type)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise RequestError("the reply is not in OpenAI's format", status) from None

    def _exchange(self, path: str, body: Mapping[str, Any] | None) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        connection = (
            HTTPSConnection(self._host, self._port, timeout=self._timeout_seconds, context=self._tls)
            if self._tls
            else HTTPConnection(self._host, self._port, timeout=self._timeout_seconds)
        )
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        with closing(connection):
            connection.request(method, self._root + path, data, headers)
            with connection.getresponse() as response:
                return response.status, response.read()


def _without_control_characters(text: str) -> str:
    """Text from a server must not be able to control the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _is_visible_ascii(text: str) -> bool:
    return re.fullmatch("[!-~]*", text) is not None


def _message_in(reply: bytes) -> str:
    text = reply.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
                return message
    return text or "no reason given"


def _safe_to_show(message: str, secrets: Sequence[str]) -> str:
    """Engines quote a request that they refuse, perhaps escaped or cut short, so pieces of a secret are hidden too."""
    message = message[: 2 * _MAX_MESSAGE_CHARACTERS]
    shown = list(_without_control_characters(message))
    for secret in secrets:
        for spelling in {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1]}:
            length = min(len(spelling), _SECRET_PIECE_CHARACTERS)
            for start in range(len(message) - length + 1):
                if message[start : start + length] in spelling:
                    shown[start : start + length] = "*" * length
    return re.sub(r"\*+", "***", "".join(shown[:_MAX_MESSAGE_CHARACTERS])).strip()
