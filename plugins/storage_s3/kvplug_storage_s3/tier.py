"""The backing-tier contract, over a bucket."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice

import obstore
from obstore.store import S3Store

import kvplug
from kvplug_storage_s3 import ranges
from kvplug_storage_s3.errors import explained
from kvplug_storage_s3.options import Options, open_store
from kvplug_storage_s3.requester import Requester

log = logging.getLogger("kvplug")

_NAME = re.compile(r"((?:[0-9a-f]{2})+)\.kv")
_FIRST_ANSWER_SECONDS = 2.0
_LISTING_RETRIES = 4
_PAGE_KEYS = 1000


class S3Tier(kvplug.BackingTier):
    def __init__(self, options: Options) -> None:
        self._options, self._requester = options, Requester(options.bucket, options.parallel)
        self._store = open_store(options, options.timeout_seconds, retries=0)
        try:
            with explained(options.bucket):
                obstore.list_with_delimiter(open_store(options, _FIRST_ANSWER_SECONDS, retries=0), "nothing")
        except kvplug.UnavailableError as error:
            log.warning("the s3 tier is down, and will be tried again: %s", error)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return list(map(bool, self._requester.map(self._contains, keys)))

    def read(self, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        plans = [ranges.split(buffers, self._options.parallel) for buffers in into]
        names = [_name(key) for key, plan in zip(keys, plans, strict=True) for _ in plan]
        wanted = [each for plan in plans for each in plan]
        received = iter(self._requester.map(partial(ranges.fetch, self._store), names, wanted))
        return [
            ranges.total_length(list(islice(received, len(plan))), buffers)
            for plan, buffers in zip(plans, into, strict=True)
        ]

    def write(self, keys: Sequence[bytes], values: Sequence[kvplug.Buffers]) -> list[bool]:
        return list(map(bool, self._requester.map(self._write, keys, values)))

    def delete(self, keys: Sequence[bytes]) -> None:
        if keys:
            self._requester.map(partial(obstore.delete, self._store), [[_name(key) for key in keys]])

    def clear(self, prefix: bytes) -> int:
        return self._delete_pages(self._pages(prefix))

    def clear_tenant(self, prefix: bytes, tenant: str) -> int:
        pages = self._pages(prefix)
        return self._delete_pages([key for key in page if kvplug.tenant_of(key) == tenant] for page in pages)

    def keys(self) -> Iterator[bytes]:
        return (key for page in self._pages(b"") for key in page)

    @cached_property
    def _listing_store(self) -> S3Store:
        """A store with obstore's retries turned on, since only obstore can retry one page of a listing."""
        return open_store(self._options, self._options.timeout_seconds, _LISTING_RETRIES)

    def _delete_pages(self, pages: Iterator[list[bytes]]) -> int:
        count = 0
        for page in pages:
            self.delete(page)
            count += len(page)
        return count

    def _contains(self, key: bytes) -> bool:
        try:
            obstore.head(self._store, _name(key))
        except FileNotFoundError:
            return False
        return True

    def _write(self, key: bytes, value: kvplug.Buffers) -> bool:
        # Upload in one request. The parts of an interrupted multipart upload would stay in the bucket, unseen but
        # billed.
        obstore.put(self._store, _name(key), b"".join(value), use_multipart=False)
        return True

    def _pages(self, prefix: bytes) -> Iterator[list[bytes]]:
        """obstore lists whole folders only, so this starts at the prefix and stops after it."""
        start, is_sorted = prefix.hex(), True
        with explained(self._options.bucket):
            for page in obstore.list(self._listing_store, offset=start or None, chunk_size=_PAGE_KEYS):
                paths = [entry["path"] for entry in page]
                names = filter(None, map(_NAME.fullmatch, paths))
                yield [bytes.fromhex(name[1]) for name in names if name[1].startswith(start)]
                # S3 Express lists in no order, and must be read to the end.
                is_sorted = is_sorted and paths == sorted(paths)
                if is_sorted and paths and paths[-1][: len(start)] > start:
                    return


def _name(key: bytes) -> str:
    return f"{key.hex()}.kv"
