"""The tier's settings, and the store that they name."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from obstore.store import S3Store

import kvplug
from kvplug_storage_s3.credentials import choose_credentials
from kvplug_storage_s3.endpoint import addressing, choose_endpoint

RETRY_SECONDS = 2


class Options(msgspec.Struct, frozen=True):
    bucket: Annotated[str, Meta(pattern="^[A-Za-z0-9._-]+$")]
    prefix: Annotated[str, Meta(pattern="^[A-Za-z0-9._=/-]*$")] = "kvplug"
    endpoint: str | None = None
    region: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]+\Z")] | None = None
    profile: str | None = None
    parallel: Annotated[int, Meta(ge=1, le=256)] = 16
    timeout_seconds: Annotated[float, Meta(ge=0.001, le=3600)] = 20.0
    ca_file: Path | None = None


def open_store(options: Options, timeout_seconds: float, retries: int) -> S3Store:
    _check_environment()
    credentials = choose_credentials(options.profile)
    profile = _profile_settings(credentials.session) if credentials else {}
    endpoint = choose_endpoint(options.endpoint, profile.get("endpoint_url"))
    settings = addressing(endpoint, options.bucket)
    if region := options.region or (credentials and credentials.session.region_name):
        settings["region"] = region
    if options.profile is not None:
        settings["skip_signature"] = False  # AWS_SKIP_SIGNATURE may be set for a public bucket of weights

    is_plain = str(endpoint).startswith("http:")
    client: Any = {"timeout": timedelta(seconds=timeout_seconds), "allow_http": is_plain}
    if not is_plain and (ca_file := options.ca_file or os.environ.get("AWS_CA_BUNDLE") or profile.get("ca_bundle")):
        client["root_certificate"] = _read_certificates(Path(ca_file).expanduser())
    return S3Store(
        options.bucket,
        prefix=options.prefix.strip("/") or None,
        client_options=client,
        # By default obstore retries for three minutes, long after the lookup has ended.
        retry_config={"max_retries": retries, "retry_timeout": timedelta(seconds=RETRY_SECONDS)},
        credential_provider=credentials,
        **settings,
    )


def _check_environment() -> None:
    """Refuses variables whose values would make obstore panic."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"):
        if not re.fullmatch("[!-~]*", os.environ.get(name, "")):
            raise kvplug.ConfigError(f"{name} has a space, a line ending or another character that cannot be sent")


def _profile_settings(session: Any) -> dict[str, Any]:
    """The AWS profile's settings, overridden by those for S3 in its `services` section."""
    core = session._session  # noqa: SLF001 (boto3 has no public way to it)
    profile, file = core.get_scoped_config(), core.full_config
    name = profile.get("services")
    # An old botocore leaves the section under its whole heading.
    services = file.get("services", {}).get(name) or file.get(f"services {name}", {})
    return {**profile, **services.get("s3", {})}


def _read_certificates(path: Path) -> bytes:
    try:
        certificates = path.read_bytes()
    except OSError as error:
        raise kvplug.ConfigError(f"cannot read the CA file {path}: {error.strerror}") from None
    if b"-----BEGIN CERTIFICATE-----" not in certificates:
        raise kvplug.ConfigError(f"the CA file {path} has no certificate in PEM form")
    return certificates
