"""What obstore's errors mean. Most have one type, and differ only in their text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from obstore.exceptions import BaseError

import kvplug

STORE_ERRORS = (BaseError, OSError)

_WRONG_SETTINGS = {
    "InvalidAccessKeyId|SignatureDoesNotMatch|AccessDenied|ExpiredToken|InvalidToken|40[13] (Un|Forb)\\w+": (
        "refuses the credentials, or they may not list, read and write it"
    ),
    "InvalidCertificate": "has a certificate that is not trusted; see ca_file",
    "NoSuchBucket": "does not exist",
    "AuthorizationHeaderMalformed|PermanentRedirect|redirect without LOCATION": "is in another region",
}
_CLOSED_PORT = "Connection refused"


def http_status(error: Exception) -> int | None:
    """The HTTP status in an error, or None if no complete reply came."""
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def is_worth_retrying(error: Exception) -> bool:
    if (status := http_status(error)) is not None:
        return status in (408, 429) or status >= 500
    return not re.search("|".join([_CLOSED_PORT, *_WRONG_SETTINGS]), str(error))


def explain(error: Exception, bucket: str) -> kvplug.KVPlugError:
    """Turns obstore's error into kvplug's. The store's reply is left out, since it may quote the request's token."""
    text = str(error)
    for pattern, problem in _WRONG_SETTINGS.items():
        if found := re.search(pattern, text):
            return kvplug.ConfigError(f"bucket {bucket!r} {problem} ({found[0]})")
    summary = re.split("[<\n]", text)[0] + (f" ({_CLOSED_PORT})" if _CLOSED_PORT in text else "")
    return kvplug.UnavailableError(f"bucket {bucket!r}: {summary}")


@contextmanager
def explained(bucket: str) -> Iterator[None]:
    try:
        yield
    except STORE_ERRORS as error:
        raise explain(error, bucket) from None
