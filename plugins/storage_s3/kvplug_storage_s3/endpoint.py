"""Which server gets the requests. obstore reads the environment too, which may be set up for another store."""

import os
import re
from typing import Any
from urllib.parse import urlsplit

import kvplug
from kvplug_storage_s3.credentials import is_on

# In obstore's order.
_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_URL = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?(?:/[\w./-]*)?", re.ASCII)


def choose_endpoint(configured: str | None, of_profile: str | None) -> str | None:
    """The endpoint's URL, or None for AWS itself."""
    for_s3, for_all, obstores_own = map(os.environ.get, _VARIABLES)
    endpoint = configured or for_s3 or for_all or of_profile or obstores_own
    # obstore panics on an empty or malformed endpoint, and repeats an endpoint's password in its errors.
    if not endpoint:
        if empty := [name for name in _VARIABLES if name in os.environ]:
            raise kvplug.ConfigError(f"{empty[0]} is set but empty: unset it, or give an `endpoint`")
        return None
    if not (found := _URL.fullmatch(endpoint)) or int(found[1] or 0) > 65535:
        raise kvplug.ConfigError("write the endpoint as http://HOST[:PORT] or https://, with no password in it")
    return endpoint


def addressing(endpoint: str | None, bucket: str) -> dict[str, Any]:
    """obstore's settings for an endpoint. It sets each one that an environment variable could otherwise override."""
    url = urlsplit(endpoint or "")
    host = url.hostname or ""
    is_aws = endpoint is None or host.endswith(".amazonaws.com")
    settings: dict[str, Any] = {"s3_express": is_aws and bucket.endswith(("--x-s3", "--xa-s3"))}
    if endpoint:
        # In the virtual-hosted style obstore adds the bucket nowhere, so the endpoint itself must name it.
        names_bucket = host.startswith(f"{bucket.lower()}.") or url.path.rstrip("/").endswith(f"/{bucket}")
        is_virtual = names_bucket and (settings["s3_express"] or is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"))
        settings |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint, "virtual_hosted_style_request": is_virtual}
    return settings
