"""`kvplug warm`, against a small imitation of an engine's OpenAI endpoint."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

import kvplug
from kvplug.cli import app
from kvplug.testing import wait_until

SALT, API_KEY = 'tenant-"é"-0123456789', "sk-test-abcdefghij"
CHAT = [{"role": "user", "content": "hello"}]


class Engine(ThreadingHTTPServer):
    """Each prompt has 100 tokens, of which 64 are cached if it has come before."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.api_keys = [], set()
        self.list_models = lambda: (200, {"data": [{"id": "llama"}]})
        self.answer = self.count_tokens
        self.ending = threading.Event()

    def count_tokens(self, body):
        cached = 64 if self.bodies.count(body) > 1 else 0
        return 200, {"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached}}}

    def hang_on(self, prompt):
        def answer(body):
            if body["prompt"] == prompt:
                self.ending.wait(60)
            return self.count_tokens(body)

        self.answer = answer

    @property
    def bodies(self):
        return [body for _, body in self.requests]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(*(self.server.list_models() if self.path.endswith("/v1/models") else (404, {})))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        self.reply(*self.server.answer(body))

    def reply(self, status, body):
        self.server.api_keys.add(self.headers["Authorization"])
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Location", f"{self.server.url}/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine():
    with Engine() as engine:
        threading.Thread(target=engine.serve_forever, args=[0.005]).start()
        yield engine
        engine.ending.set()
        engine.shutdown()


@pytest.fixture
def warm(engine, tmp_path):
    def warm(content, *flags, name="prompts", url=engine.url):
        if isinstance(content, list):
            content = "".join(json.dumps(line) + "\n" for line in content)
        data, file = content.encode() if isinstance(content, str) else content, tmp_path / name
        file.write_bytes(data)
        arguments = ["warm", "-" if name == "-" else str(file), "--url", url, "--concurrency", "1", *flags]
        return CliRunner().invoke(app, arguments, data, {"SALT": SALT, "KEY": API_KEY + "\n"}, catch_exceptions=False)

    return warm


def test_each_kind_of_line_becomes_a_request_for_one_token(warm, engine):
    recorded = {"messages": CHAT, "tools": ["a tool"], "stream": True, "n": 3, "max_tokens": 99, "model": "lora"}
    batch = {"custom_id": "1", "method": "POST", "body": {"prompt": "in a batch", "cache_salt": None}}
    result = warm([{"prompt": "text"}, {"prompt": [1, 2], "cache_salt": "own"}, recorded, batch], "--salt-env", "SALT")
    usual = {"model": "llama", "max_tokens": 1, "cache_salt": SALT}
    assert engine.requests == [
        ("/v1/completions", usual | {"prompt": "text"}),
        ("/v1/completions", usual | {"prompt": [1, 2], "cache_salt": "own"}),
        ("/v1/chat/completions", usual | {"messages": CHAT, "tools": ["a tool"], "model": "lora"}),
        ("/v1/completions", usual | {"prompt": "in a batch"}),
    ]
    assert (result.exit_code, result.stderr, engine.api_keys) == (0, "", {None})


def test_the_summary_says_what_was_sent_and_what_was_cached(warm, engine):
    text = warm("a\nb\na\n").stdout
    assert "Warmed 3 of 3 prompts" in text
    assert "Sent 300 tokens, of which 64 were already cached." in text
    assert json.loads(warm("a\nc\n", "--json").stdout) | {"seconds": 0} == {
        "url": f"{engine.url}/v1",
        "model": "llama",
        "prompts": 2,
        "warmed": 2,
        "failed": 0,
        "unfinished": 0,
        "prompt_tokens": 200,
        "cached_tokens": 64,
        "seconds": 0,
        "stopped": None,
        "failures": [],
    }
    engine.answer = lambda _: (200, {"usage": {"prompt_tokens": 5, "prompt_tokens_details": None}})
    assert json.loads(warm("a", "--json").stdout)["cached_tokens"] is None
    assert "--enable-prompt-tokens-details" in warm("a").stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["prompts.txt", "-"])
def test_files_as_people_save_them(warm, engine, encoding, name):
    warm("\r\n été \u2028x \r\n \r\n[INST] b\rc".encode(encoding), name=name)
    warm('\r\n {"prompt": "d\\né"} \r\n\r\n'.encode(encoding), name=name)
    warm('{"prompt": "e"}'.encode(encoding), "--format", "text", name=name)
    expected = [" été \u2028x ", "[INST] b", "c", "d\né", '{"prompt": "e"}']
    assert [body["prompt"] for body in engine.bodies] == expected


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"prompt": "a", "cache_salt": "secret"', "not JSON at column"),
        ("A title", "not JSON at column 1"),
        ('[{"prompt": "secret"}]', "one JSON object"),
        ("[" * 100_000, "(too deep|not JSON)"),
        ('{"text": "secret"}', "either `prompt` or `messages`"),
        ('{"prompt": "a", "messages": [{"role": "user"}]}', "either `prompt` or `messages`"),
        ('{"prompt": ""}', "not empty"),
        ('{"prompt": [1, true]}', "token ids"),
        ('{"prompt": ["secret"]}', "token ids"),
        ('{"messages": ["secret"]}', "`role`"),
        ('{"prompt": "a", "cache_salt": ["secret"]}', "`cache_salt` must be text"),
        ('{"prompt": "a", "salt": "secret"}', "must be named `cache_salt`"),
        ('{"custom_id": "1", "cache_salt": "secret", "body": {"prompt": "a"}}', "inside `body`"),
        ("caf\udce9", "not UTF-8"),
    ],
    ids=lambda value: value[:40].encode(errors="replace").decode(),
)
def test_one_wrong_line_stops_everything(warm, engine, line, reason):
    with pytest.raises(kvplug.InputError, match=f"line 3.*{reason}") as error:
        warm(f'{{"prompt": "fine"}}\n\n{line}\n'.encode(errors="surrogateescape"), name="prompts.jsonl")
    assert (engine.requests, "secret" in str(error.value)) == ([], False)


def test_a_file_that_is_empty_or_might_be_either_format(warm):
    with pytest.raises(kvplug.InputError, match="has no prompts"):
        warm("\n \n")
    with pytest.raises(kvplug.InputError, match=r"(?s)line 1:.*line 10:.*and 2 more.*--format text"):
        warm("A title\n" * 12 + '{"prompt": "a"}')


def test_spellings_of_the_url(warm, engine):
    for end in "/", "/v1", "/v1/", "/v1/chat/completions", "/route/v1":
        warm("a", url=engine.url + end)
    warm("a", url=engine.url.removeprefix("http://"))
    assert [path for path, _ in engine.requests] == [
        *["/v1/completions"] * 4,
        "/route/v1/completions",
        "/v1/completions",
    ]
    for url in (
        "",
        "ftp://127.0.0.1",
        "127.0.0.1:secret",
        "http://[::1",
        "http://me:secret@127.0.0.1",
        "127.0.0.1/?secret",
    ):
        with pytest.raises(kvplug.InputError, match="--url") as error:
            warm("a", url=url)
        assert "secret" not in str(error.value)


def test_the_model_is_chosen_only_if_there_is_one(warm, engine):
    engine.list_models = lambda: (200, {"data": [{"id": "llama"}, {"id": "lora"}]})
    with pytest.raises(kvplug.InputError, match="serves llama, lora; choose one with --model"):
        warm("a")
    warm([{"prompt": "a", "model": "lora"}])
    engine.list_models = lambda: (404, {})
    with pytest.raises(kvplug.InputError, match="lists no models"):
        warm("a")
    warm("a", "--model", "mine")
    assert [body["model"] for body in engine.bodies] == ["lora", "mine"]


def test_an_engine_that_is_absent_starting_or_locked(warm, engine):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(kvplug.UnavailableError, match=r"/v1/models: no answer.*refused"):
            warm("a", url=f"127.0.0.1:{not_listening.getsockname()[1]}")
    engine.list_models = iter([(503, {}), engine.list_models()]).__next__
    assert warm("a", "--wait", "60").exit_code == 0
    engine.list_models = lambda: (401, {"error": "Unauthorized"})
    with pytest.raises(kvplug.UnavailableError, match=r"HTTP 401: Unauthorized.*--api-key-env"):
        warm("a", "--wait", "600")


def test_failures_are_counted_and_the_rest_is_sent(warm, engine):
    odd = {"long": (400, {"error": {"message": "too\x1b long"}}), "moved": (307, ""), "page": (200, "<html>")}
    engine.answer = lambda body: odd.get(body["prompt"]) or engine.count_tokens(body)
    result = warm("long\n" * 11 + "moved\npage\nfine\n", "--json")
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["warmed"], summary["failed"], len(engine.requests)) == (1, 1, 13, 14)
    assert summary["failures"][10:] == [
        {"line": 11, "error": "HTTP 400: too  long"},
        {"line": 12, "error": 'HTTP 307: ""'},
        {"line": 13, "error": "the reply is not in OpenAI's format"},
    ]
    engine.hang_on("slow")
    result = warm("slow\n", "--timeout", "0.5")
    assert (result.exit_code, result.stderr) == (1, "line 1: no answer within 0.5 s\n")


def test_it_gives_up_on_an_engine_that_fails_everything(warm, engine):
    engine.answer = lambda _: (500, {"message": "the engine is dead"})
    result = warm("a\n" * 50)
    assert (result.exit_code, len(engine.requests), "Unfinished prompts: 40" in result.stdout) == (1, 10, True)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_secrets_are_sent_and_never_shown(warm, engine, flags):
    engine.answer = lambda body: (400, {"message": f"bad {body} {json.dumps(body)} {SALT[-9:]} {API_KEY[:12]}"})
    output = warm("a", "--salt-env", "SALT", "--api-key-env", "KEY", *flags).output
    assert (engine.api_keys, engine.bodies[0]["cache_salt"]) == ({f"Bearer {API_KEY}"}, SALT)
    assert "bad {'cache_salt': '***'" in output
    assert not [piece for piece in ("tenant", "é", "u00e9", "3456", "sk-test") if piece in output]
    for flag in "--salt-env", "--api-key-env":
        with pytest.raises(kvplug.InputError, match=f"^{flag} must name") as error:
            warm("a", flag, API_KEY)
        assert API_KEY not in str(error.value)


def test_as_many_requests_are_under_way_as_were_asked_for(warm, engine):
    seen = []
    barrier = threading.Barrier(3, action=lambda: seen.append(len(engine.requests)), timeout=30)
    engine.answer = lambda body: (barrier.wait(), engine.count_tokens(body))[1]
    assert (warm("a\n" * 9, "--concurrency", "3").exit_code, seen) == (0, [3, 6, 9])


def test_on_a_terminal_a_bar_shows_progress_and_ctrl_c_does_not_wait_for_the_engine(engine, tmp_path):
    engine.hang_on("slow")
    (tmp_path / "prompts").write_text("a\nslow\nb\n")
    command = [sys.executable, "-m", "kvplug.cli", "warm", tmp_path / "prompts", "--url", engine.url, "--json"]
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*command, "--concurrency", "1"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        os.close(terminal)
        shown = b""
        while b"100 tokens" not in shown:
            shown += os.read(screen, 4096)
        wait_until(lambda: len(engine.requests) == 2)
        process.send_signal(signal.SIGINT)
        summary = json.loads(process.communicate(timeout=30)[0])
    os.close(screen)
    assert (process.returncode, summary["stopped"], summary["warmed"], summary["unfinished"]) == (
        130,
        "interrupted",
        1,
        2,
    )
    assert b"1/3" in shown


def test_retain_is_added_to_each_lines_own_options(warm, engine):
    own = {"other": 1, "kvplug": {"tags": {"a": "b"}}}
    assert warm([{"prompt": "a"}, {"prompt": "b", "kv_transfer_params": own}], "--retain", "60").exit_code == 0
    assert [body["kv_transfer_params"] for body in engine.bodies] == [
        {"kvplug": {"retain_seconds": 60}},
        {"other": 1, "kvplug": {"retain_seconds": 60, "tags": {"a": "b"}}},
    ]
    for params, seconds in ({}, "-1"), ({"kvplug": 5}, "1"):
        with pytest.raises(kvplug.InputError, match="--retain"):
            warm([{"prompt": "a", "kv_transfer_params": params}], "--retain", seconds)
