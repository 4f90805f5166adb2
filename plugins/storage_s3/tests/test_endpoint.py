"""Which server gets the requests, and whether it is trusted."""

from contextlib import closing

import pytest
from certificates import Authority
from mock_s3 import MockS3

import kvplug
from kvplug_storage_s3.endpoint import addressing
from kvplug_storage_s3.options import Options, open_store

PROFILE = "[profile kv]\naws_access_key_id = mine\naws_secret_access_key = b\n"
# The first that is set wins.
SOURCES = ["option", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "services", "profile", "AWS_ENDPOINT"]


def write(tier):
    assert tier.write([b"k"], [[memoryview(b"v")]]) == [True]


@pytest.mark.parametrize("winner", SOURCES)
def test_the_order_of_endpoints(mock, open_tier, aws_files, monkeypatch, winner):
    with closing(MockS3()) as other:
        given = dict.fromkeys(SOURCES[SOURCES.index(winner) :], other.endpoint) | {winner: mock.endpoint}
        text = PROFILE + (f"endpoint_url = {given['profile']}\n" if "profile" in given else "")
        if "services" in given:
            text += f"services = mine\n[services mine]\ns3 =\n  endpoint_url = {given['services']}\n"
        aws_files[0].write_text(text)
        for name in filter(str.isupper, given):
            monkeypatch.setenv(name, given[name])
        write(open_tier(mock.config(endpoint=given.get("option"), profile="kv")))
        assert (list(mock.objects), other.requests) == (["/test/kvplug/6b.kv"], [])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL_S3", ""),
        ("AWS_ENDPOINT_URL_S3", "no url"),
        ("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true"),
        ("AWS_S3_EXPRESS", "true"),
        ("AWS_BUCKET", "weights"),
        ("AWS_REGION", "eu-west-1"),
        ("AWS_DEFAULT_REGION", "eu-west-1"),
        ("AWS_SKIP_SIGNATURE", "true"),
        ("AWS_CA_BUNDLE", "absent.pem"),
    ],
)
def test_a_variable_for_another_store_does_not_overrule_the_config(
    mock, open_tier, aws_files, monkeypatch, name, value
):
    aws_files[0].write_text(PROFILE)
    monkeypatch.setenv(name, value)
    write(open_tier(mock.config(profile="kv")))
    assert list(mock.objects) == ["/test/kvplug/6b.kv"]
    assert mock.requests[-1].access_key == "mine"
    assert "/us-east-1/s3/" in mock.requests[-1].headers["authorization"]


def test_an_endpoint_that_names_the_bucket_may_be_virtual_hosted(mock, open_tier, monkeypatch):
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    write(open_tier(mock.config(endpoint=f"{mock.endpoint}/test")))
    assert list(mock.objects) == ["/test/kvplug/6b.kv"]
    assert addressing("https://test.store.example", "test")["virtual_hosted_style_request"]


def test_an_empty_variable_is_named(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "")
    with pytest.raises(kvplug.ConfigError, match="AWS_ENDPOINT_URL_S3 is set but empty"):
        open_store(Options("b"), 1, 0)


@pytest.mark.parametrize(
    ("bucket", "endpoint", "is_express"),
    [
        ("kv--use1-az4--x-s3", None, "true"),
        ("kv--use1-az4--xa-s3", None, "true"),
        ("kv--use1-az4--x-s3", "http://127.0.0.1:1", "false"),
        ("kv", None, "false"),
    ],
)
def test_a_directory_bucket_is_known_by_its_name(bucket, endpoint, is_express):
    """This makes no request."""
    assert open_store(Options(bucket, endpoint=endpoint), 1, 0).config["s3_express"] == is_express


def test_a_private_certificate_authority(tmp_path, open_tier, aws_files, monkeypatch):
    ours, stranger = Authority(tmp_path / "ours"), Authority(tmp_path / "stranger")
    aws_files[0].write_text(f"{PROFILE}ca_bundle = {ours.file}\n")
    with closing(MockS3(ours.issue("server"))) as server:
        for ca_file, problem in [
            (None, "not trusted"),
            (stranger.file, "not trusted"),
            (tmp_path / "absent", "cannot read"),
            (aws_files[0], "PEM"),
        ]:
            with pytest.raises(kvplug.ConfigError, match=problem):
                open_tier(server.config(ca_file=ca_file))
        write(open_tier(server.config(profile="kv")))
        monkeypatch.setenv("AWS_CA_BUNDLE", str(stranger.file))
        write(open_tier(server.config(ca_file=ours.file)))
        monkeypatch.setenv("AWS_CA_BUNDLE", str(ours.file))
        write(open_tier(server.config()))
