"""The tier's settings, and the store that they name."""

import os
import re
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from obstore.store import S3Store

import kvplug


class Options(msgspec.Struct, frozen=True):
    bucket: Annotated[str, Meta(pattern="^[A-Za-z0-9._-]+$")]
    prefix: Annotated[str, Meta(pattern="^[A-Za-z0-9._=/-]*$")] = "kvplug"
    endpoint: str | None = None
    region: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]+\Z")] | None = None
    profile: str | None = None
    parallel: Annotated[int, Meta(ge=1, le=256)] = 16
    timeout_seconds: Annotated[float, Meta(ge=0.001, le=3600)] = 20.0


_ROLES = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI")


def open_store(options: Options, timeout_seconds: float, retries: int) -> S3Store:
    endpoint = options.endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    given: dict[str, Any] = {"region": options.region}
    if session := _profile(options):
        from obstore.auth.boto3 import Boto3CredentialProvider

        given["credential_provider"] = Boto3CredentialProvider(session)
        endpoint = endpoint or session._session.get_scoped_config().get("endpoint_url")  # noqa: SLF001
    elif _has_no_credentials():
        raise kvplug.ConfigError("there are no credentials: set AWS_ACCESS_KEY_ID and its secret, or a `profile`")
    _check(endpoint or os.environ.get("AWS_ENDPOINT"))
    return S3Store(
        options.bucket,
        prefix=options.prefix.strip("/") or None,
        client_options={"timeout": timedelta(seconds=timeout_seconds), "allow_http": str(endpoint).startswith("http:")},
        # By default it goes on for three minutes, long after the request has ended.
        retry_config={"max_retries": retries, "retry_timeout": timedelta(seconds=2)},
        **{name: value for name, value in {**given, "endpoint": endpoint}.items() if value},
    )


def _has_no_credentials() -> bool:
    """obstore would ask the instance's metadata service even when that is turned off."""
    is_off = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    return is_off and not any(map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE", *_ROLES)))


def _check(endpoint: str | None) -> None:
    """obstore panics at these, or repeats a password in its errors."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"):
        if not re.fullmatch("[!-~]*", os.environ.get(name, "")):
            raise kvplug.ConfigError(f"{name} has a space, a line ending or another character that cannot be sent")
    if endpoint:
        found = re.fullmatch(r"https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?(?:/[\w./-]*)?", endpoint, re.ASCII)
        if not found or int(found[1] or 0) > 65535:
            raise kvplug.ConfigError("write the endpoint as http://HOST[:PORT] or https://, with no password in it")


def _profile(options: Options) -> Any:
    """obstore reads the environment, web identities and roles by itself, but not the files in ~/.aws."""
    if options.profile is None:
        if "AWS_ACCESS_KEY_ID" in os.environ:
            return None
        file = Path(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")).expanduser()
        if "AWS_PROFILE" not in os.environ and not os.path.exists(file):
            return None
    if find_spec("boto3") is None:
        raise kvplug.ConfigError("credentials in ~/.aws are read through boto3: `pip install boto3`")
    import boto3

    return boto3.Session(profile_name=options.profile)
