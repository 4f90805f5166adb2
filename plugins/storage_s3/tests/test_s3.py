import threading
from collections import Counter

import pytest
from stores import PASSWORD

import kvplug
from kvplug_storage_s3.options import Options, open_store
from kvplug_storage_s3.parallel import in_parallel


def test_a_bucket_that_is_not_there(s3, open_tier):
    with pytest.raises(kvplug.ConfigError, match="'absent' does not exist"):
        open_tier(s3.config(bucket="absent"))


def test_credentials_from_a_profile(s3, prefix, open_tier, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text(f"[kv]\naws_access_key_id = test\naws_secret_access_key = {PASSWORD}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert open_tier(s3.config(prefix=prefix, profile="kv")).write([b"k"], [[memoryview(b"v")]]) == [True]
    with pytest.raises(kvplug.ConfigError, match="other"):
        open_tier(s3.config(profile="other"))


def test_a_profiles_endpoint(tmp_path, monkeypatch):
    profile = "[profile kv]\naws_access_key_id = a\naws_secret_access_key = b\nendpoint_url = http://127.0.0.1:1\n"
    (tmp_path / "config").write_text(profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert open_store(Options("b", profile="kv"), 1, 0).config["endpoint"] == "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "http://user:s3cr3t@127.0.0.1:1"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:99999"),
        ("AWS_SESSION_TOKEN", "s3cr3t\n"),
        ("AWS_ACCESS_KEY_ID", ""),
    ],
)
def test_a_wrong_environment_is_refused_before_any_request(monkeypatch, name, value):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv(name, value)
    with pytest.raises(kvplug.ConfigError) as raised:
        open_store(Options("b"), 1, 0)
    assert "s3cr3t" not in str(raised.value)


def test_requests_run_together_and_a_failure_waits_for_the_others():
    together, ended = threading.Barrier(3, timeout=30), []

    def work(number):
        together.wait()
        threading.Event().wait(0.1 * number)
        ended.append(1 / number)

    with pytest.raises(ZeroDivisionError):
        in_parallel(3, work, range(3))
    assert sorted(ended) == [0.5, 1]


def test_a_clear_of_one_model(s3, prefix, open_tier):
    tier, keys = open_tier(s3.config(prefix=prefix)), [b"\x0f\xff", b"\x10", b"\x10\x00", b"\x10\xff", b"\x11\x00"]
    tier.write(keys, [[memoryview(b"v")]] * len(keys))
    tier.clear(b"\x10")
    assert sorted(tier.keys()) == [keys[0], keys[-1]]


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_clear_of_one_model_lists_little_else(mock, open_tier, is_sorted):
    tier = open_tier(mock.config())
    counts = {"0f": 3000, "10": 1500, "11": 3000}
    mock.objects = {f"/test/kvplug/{model}{n:04x}.kv": b"" for model, count in counts.items() for n in range(count)}
    if not is_sorted:
        mock.order = lambda names: sorted(names, key=lambda name: name[::-1])
    mock.requests.clear()
    tier.clear(b"\x10")
    assert Counter(path.split("/")[-1][:2] for path in mock.objects) == {"0f": 3000, "11": 3000}
    assert sum("list-type" in request.query for request in mock.requests) == (2 if is_sorted else 5)
