"""Where the credentials come from, and keeping those from boto3 fresh.

obstore reads the environment, web identities and most roles by itself, and renews them. boto3 does the rest.
"""

import os
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from importlib.util import find_spec
from typing import TYPE_CHECKING

import kvplug

if TYPE_CHECKING:
    from obstore.store import S3Credential

_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_SOURCES_OF_OBSTORE = [
    ("AWS_ACCESS_KEY_ID",),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
]
_LONGEST_USE_SECONDS, _SHORTEST_USE_SECONDS = 60.0, 0.1
_FILE_CHECK_SECONDS = 1.0


class Boto3Credentials:
    """Gives boto3's credentials to obstore, whose own provider keeps them for 30 minutes even if they expire sooner."""

    refresh_threshold = timedelta(0)
    """obstore asks again this long before `expires_at`."""

    def __init__(self, profile: str | None) -> None:
        if find_spec("boto3") is None:
            raise kvplug.ConfigError(
                "credentials in ~/.aws, or from a container without a token file, need boto3: `pip install boto3`"
            )
        self._profile = profile
        self._load()

    def __call__(self) -> "S3Credential":
        # boto3 reads its files once, but an agent may rewrite them with new keys.
        if _file_versions() != self._loaded_versions:
            with suppress(Exception):  # a file is half written: the old keys serve until the next check
                self._load()
        keys = self._credentials.get_frozen_credentials()  # renews those that expire soon
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(timezone.utc) + timedelta(seconds=self._seconds_of_use()),
        }

    def _load(self) -> None:
        import boto3

        versions, session = _file_versions(), boto3.Session(profile_name=self._profile)
        if (credentials := session.get_credentials()) is None:
            raise kvplug.ConfigError(f"profile {session.profile_name!r} has no credentials")
        self.session, self._credentials, self._loaded_versions = session, credentials, versions

    def _seconds_of_use(self) -> float:
        """At most half of the credentials' remaining life, which boto3 reveals only through `refresh_needed`."""
        if not hasattr(self._credentials, "refresh_needed"):
            return _FILE_CHECK_SECONDS
        seconds = _LONGEST_USE_SECONDS
        while seconds > _SHORTEST_USE_SECONDS and self._credentials.refresh_needed(2 * seconds):
            seconds /= 2
        return seconds


def choose_credentials(profile: str | None) -> Boto3Credentials | None:
    """A provider of credentials from boto3, or None to let obstore find them."""
    if profile is not None:
        return Boto3Credentials(profile)
    if "AWS_ACCESS_KEY_ID" not in os.environ and (
        "AWS_PROFILE" in os.environ or os.path.exists(_path("AWS_SHARED_CREDENTIALS_FILE"))
    ):
        return Boto3Credentials(None)
    if is_on("AWS_SKIP_SIGNATURE") or any(all(map(os.environ.get, names)) for names in _SOURCES_OF_OBSTORE):
        return None
    # From here on obstore would ask the instance's metadata service, even when that is turned off.
    if os.environ.get("AWS_WEB_IDENTITY_TOKEN_FILE"):
        raise kvplug.ConfigError("the credentials of AWS_WEB_IDENTITY_TOKEN_FILE need AWS_ROLE_ARN too")
    if os.environ.get("AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        return Boto3Credentials(None)
    if is_on("AWS_EC2_METADATA_DISABLED"):
        raise kvplug.ConfigError("there are no credentials: set AWS_ACCESS_KEY_ID and its secret, or a `profile`")
    return None


def is_on(variable: str) -> bool:
    """Whether an environment variable is true, by obstore's rules."""
    return os.environ.get(variable, "").lower() in ("true", "1", "on", "yes", "y")


def _path(variable: str) -> str:
    return os.path.expanduser(os.environ.get(variable, _FILES[variable]))


def _file_versions() -> dict[str, tuple[int, int, int]]:
    versions = {}
    for variable in _FILES:
        with suppress(OSError):
            status = os.stat(_path(variable))
            versions[variable] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return versions
