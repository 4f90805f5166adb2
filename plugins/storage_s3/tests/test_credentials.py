"""Where credentials come from, and their renewal."""

import json
from datetime import datetime, timedelta, timezone

import pytest

import kvplug
from kvplug.testing import wait_until
from kvplug_storage_s3.credentials import Boto3Credentials
from kvplug_storage_s3.options import Options, open_store


def after(seconds):
    return datetime.now(timezone.utc) + timedelta(seconds=seconds)


def temporary(key, expiry):
    fields = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Token": "t", "SessionToken": "t"}
    return json.dumps({**fields, "Expiration": expiry.isoformat()})


@pytest.fixture
def issued(aws_files, tmp_path):
    """The file whose text the profile's process gives."""
    aws_files[0].write_text(f"[profile kv]\ncredential_process = cat {tmp_path / 'issued'}\n")
    return tmp_path / "issued"


@pytest.fixture
def no_keys(mock, aws_files, monkeypatch):
    """What asks for an instance's role asks the mock."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", mock.endpoint)


def key_in_use(tier, mock):
    tier.contains([b"k"])
    return mock.requests[-1].access_key


@pytest.mark.parametrize("life_seconds", [50, 5 * 60, 16 * 60, 3600])
def test_credentials_are_never_handed_over_as_good_beyond_their_end(issued, life_seconds):
    issued.write_text(temporary("first", expiry := after(life_seconds)))
    began, provider = after(0), Boto3Credentials("kv")
    assert began < provider()["expires_at"] - provider.refresh_threshold < expiry


def test_requests_get_renewed_credentials(mock, open_tier, issued, monkeypatch):
    monkeypatch.setattr("kvplug_storage_s3.credentials._LONGEST_USE_SECONDS", 0.1)
    issued.write_text(temporary("first", after(300)))
    tier = open_tier(mock.config(profile="kv"))
    assert key_in_use(tier, mock) == "first"
    issued.write_text(temporary("second", after(3600)))
    wait_until(lambda: key_in_use(tier, mock) == "second")


def test_a_renewal_that_fails_is_tried_again(mock, open_tier, issued):
    issued.write_text(temporary("first", after(300)))
    tier = open_tier(mock.config(profile="kv"))
    issued.write_text("junk")
    with pytest.raises(kvplug.UnavailableError, match="credential"):
        tier.contains([b"k"])
    issued.write_text(temporary("second", after(3600)))
    assert key_in_use(tier, mock) == "second"


def test_keys_that_an_agent_rewrites_are_read_again(mock, open_tier, aws_files):
    text = "[kv]\naws_access_key_id = {}\naws_secret_access_key = s\n"
    aws_files[1].write_text(text.format("first"))
    tier, provider = open_tier(mock.config(profile="kv")), Boto3Credentials("kv")
    assert key_in_use(tier, mock) == "first"
    for half_written in "", "[kv]\n", "[kv]\naws_access_key_id = second\n":
        aws_files[1].write_text(half_written)
        assert provider()["access_key_id"] == "first"
    aws_files[1].write_text(text.format("second"))
    wait_until(lambda: key_in_use(tier, mock) == "second")


@pytest.mark.parametrize(
    "variable", ["AWS_CONTAINER_AUTHORIZATION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", None]
)
def test_a_containers_role_is_used_and_renewed(mock, open_tier, no_keys, monkeypatch, tmp_path, variable):
    monkeypatch.setattr("kvplug_storage_s3.credentials._LONGEST_USE_SECONDS", 0.1)
    (tmp_path / "token").write_text("token")
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "token") if variable.endswith("FILE") else "token")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{mock.endpoint}/role")
    mock.objects["/role"] = temporary("first", after(200)).encode()
    tier = open_tier(mock.config())
    assert key_in_use(tier, mock) == "first"
    mock.objects["/role"] = temporary("second", after(3600)).encode()
    wait_until(lambda: key_in_use(tier, mock) == "second")
    assert {each.headers.get("authorization") for each in mock.requests if each.path == "/role"} == {
        variable and "token"
    }
    assert not [each for each in mock.requests if each.path.startswith("/latest")]


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "token", "AWS_ROLE_ARN"),
        ("AWS_ROLE_ARN", "arn", "no credentials"),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token", "no credentials"),
        ("AWS_SKIP_SIGNATURE", "false", "no credentials"),
    ],
)
def test_half_a_source_does_not_lead_to_the_metadata_service(mock, no_keys, monkeypatch, name, value, problem):
    monkeypatch.setenv(name, value)
    with pytest.raises(kvplug.ConfigError, match=problem):
        open_store(Options("b", endpoint=mock.endpoint), 1, 0)
