"""What a chunk is called: a namespace, and a digest chained over everything in the prompt up to its end."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from kvplug._native import pack_tokens
from kvplug.core.errors import InputError, as_int, checked_int, checked_str

NAMESPACE_BYTES = 24
DIGEST_BYTES = 32
KEY_BYTES = NAMESPACE_BYTES + DIGEST_BYTES
LABEL_BYTES = 16
_TOKEN_BYTES = 4

# Each kind of hashed message starts with a byte of its own, so none can be mistaken for another.
_SEED, _TEXT_CHUNK, _MEDIA_CHUNK, _OPAQUE = b"S", b"T", b"M", b"O"

# With ASCII escapes, an emoji and the two surrogates that spell it would be written alike.
_JSON = json.JSONEncoder(sort_keys=True, ensure_ascii=False, separators=(",", ":"))

Hasher: TypeAlias = Callable[[bytes], bytes]
"""A cryptographic hash with 32 bytes of output. It is called from several threads.

For speed it may have `chain(marker, digest, data, size)`, which gives for each whole piece of that size the hash of the
marker, the digest before it and the piece. The built-in `sha256` also has `chain_of_tokens`, which packs the tokens
while it hashes them.
"""

Tokens: TypeAlias = Iterable[Any]
"""Token ids: a list, a tuple, or a one-dimensional array or tensor of integers."""


def canonical(value: object) -> bytes:
    """JSON that is equal for equal values in every process, and different for different strings."""
    return _JSON.encode(value).encode("utf-8", "surrogatepass")


def portable(text: str) -> str:
    """Text that UTF-8 can carry. Only strings with lone surrogates change, and no two strings give the same result."""
    return "\ufffd" + ascii(text) if re.search("^\ufffd|[\ud800-\udfff]", text) else text


def fingerprint(value: object) -> bytes:
    return hashlib.sha256(canonical(value)).digest()


def tenant_label(salt: str) -> str:
    """The name by which kvplug knows the tenant that has this salt: 32 hex digits, which do not reveal the salt."""
    # Every salted lookup pays for this, and a string by itself is encoded much faster than a list.
    message = b'["kvplug tenant",%b]' % canonical(checked_str("salt", salt))
    return hashlib.sha256(message).digest()[:LABEL_BYTES].hex()


def tenant_of(key: bytes) -> str:
    """The tenant's label in a key that a backing tier was given, or "" if it has none."""
    return key[KEY_BYTES:].hex() if len(key) == KEY_BYTES + LABEL_BYTES else ""


class Key(NamedTuple):
    """The name of one stored chunk. Tiers and policies see `bytes(key)`; people see `str(key)`."""

    namespace: bytes
    digest: bytes

    def __bytes__(self) -> bytes:
        return self.namespace + self.digest

    def __str__(self) -> str:
        return f"{self.namespace.hex()}-{self.digest.hex()}"

    @classmethod
    def parse(cls, key: str | bytes) -> "Key":
        """The inverse of both `str` and `bytes`."""
        if isinstance(key, bytes) and len(key) == KEY_BYTES:
            return cls(key[:NAMESPACE_BYTES], key[NAMESPACE_BYTES:])
        pattern = f"([0-9a-f]{{{2 * NAMESPACE_BYTES}}})-([0-9a-f]{{{2 * DIGEST_BYTES}}})"
        if isinstance(key, str) and (match := re.fullmatch(pattern, key)):
            return cls(bytes.fromhex(match[1]), bytes.fromhex(match[2]))
        raise InputError(f"{key!r} is not a kvplug key")


@dataclass(frozen=True)
class Media:
    """An image, a sound or embeddings in place of the tokens [start, start + tokens). `id` names its content."""

    id: str
    start: int
    tokens: int

    def __post_init__(self) -> None:
        checked_str("a media id", self.id)
        object.__setattr__(self, "start", checked_int("a media item's start", self.start, 0))
        object.__setattr__(self, "tokens", checked_int("a media item's tokens", self.tokens, 1))


@dataclass(frozen=True)
class Keys:
    """The digests of a prompt's whole chunks, from `Model.keys` or `Model.opaque_keys`. Immutable."""

    chunk_tokens: int
    hasher: Hasher = field(repr=False, compare=False)
    digests: tuple[bytes, ...] = field(default=(), repr=False)
    opaque: bool = False
    _seed: bytes = field(default=b"", repr=False)
    _tail: bytes = field(default=b"", repr=False)  # the packed tokens after the last whole chunk
    _media: tuple[Media, ...] = field(default=(), repr=False)  # the items that reach past that chunk
    tenant: str = field(default="", compare=False)
    """The `tenant_label` of their salt, or "" if they have none."""

    def without_tenant(self) -> "Keys":
        """The same keys, for a salt that stands for something else than a tenant."""
        return replace(self, tenant="")

    def __len__(self) -> int:
        return len(self.digests)

    @property
    def tokens(self) -> int:
        """How many tokens the whole chunks cover."""
        return len(self.digests) * self.chunk_tokens

    @property
    def tail_tokens(self) -> int:
        """How many follow them."""
        return len(self._tail) // _TOKEN_BYTES

    def extend(self, more: Tokens, *, media: Iterable[Media] = ()) -> "Keys":
        """The keys of this prompt followed by `more`: tokens, or the engine's keys if these are opaque.

        Only what is new is hashed. Media positions count from the start of the whole prompt.
        """
        if not self.opaque:
            tokens, items = as_list("tokens", more), self._media + self._checked_media(media)
            if not (self._tail or items) and (keys := self._chain_in_one_pass(tokens)) is not None:
                return keys
            return self._chain(self._tail + _packed(tokens), items)
        if media:
            raise InputError("opaque keys take no media: the engine's keys must cover them")
        digests = (self.hasher(_OPAQUE + self._seed + key) for key in _opaque_bytes(more))
        return replace(self, digests=(*self.digests, *digests))

    def _checked_media(self, media: Iterable[Media]) -> tuple[Media, ...]:
        if type(media) is tuple and not media:
            return ()
        items = tuple(as_list("media", media))
        known = self.tokens + self.tail_tokens
        for item in items:
            if not isinstance(item, Media):
                raise InputError(f"media must be a list of kvplug.Media, not of {type(item).__name__}")
            if item.start < known:
                raise InputError(f"media {item.id!r} starts at token {item.start}, but {known} already have keys")
        return items

    def _chain_in_one_pass(self, tokens: list[Any]) -> "Keys | None":
        """The quick way for plain text. None if the hasher lacks it, or if a token must be converted or refused."""
        if (chain := getattr(self.hasher, "chain_of_tokens", None)) is None:
            return None
        try:
            digests = chain(_TEXT_CHUNK, self.digests[-1] if self.digests else self._seed, tokens, self.chunk_tokens)
            tail = pack_tokens(tokens[len(digests) * self.chunk_tokens :])
        except ValueError:
            return None
        return Keys(self.chunk_tokens, self.hasher, (*self.digests, *digests), False, self._seed, tail, (), self.tenant)

    def _chain(self, packed: bytes, media: tuple[Media, ...]) -> "Keys":
        size = self.chunk_tokens * _TOKEN_BYTES
        count = len(packed) // size
        labels = self._media_labels(media, count)
        hasher, digests = self.hasher, []
        digest = self.digests[-1] if self.digests else self._seed
        if not labels and (chain := getattr(hasher, "chain", None)):
            digests = chain(_TEXT_CHUNK, digest, packed, size)
        for chunk in range(len(digests), count):
            message = digest + packed[chunk * size : (chunk + 1) * size]
            digest = hasher(_MEDIA_CHUNK + message + labels[chunk] if chunk in labels else _TEXT_CHUNK + message)
            digests.append(digest)
        end = self.tokens + count * self.chunk_tokens
        unfinished = tuple(item for item in media if item.start + item.tokens > end)
        tail = packed[count * size :]
        whole = (*self.digests, *digests)
        return Keys(self.chunk_tokens, hasher, whole, False, self._seed, tail, unfinished, self.tenant)

    def _media_labels(self, media: tuple[Media, ...], count: int) -> dict[int, bytes]:
        """For each of the next `count` chunks that media overlap, what names those media."""
        items: dict[int, list[tuple[int, int, str]]] = {}
        for item in media:
            first = item.start // self.chunk_tokens - len(self)
            last = (item.start + item.tokens - 1) // self.chunk_tokens - len(self)
            for chunk in range(max(first, 0), min(last + 1, count)):
                items.setdefault(chunk, []).append((item.start, item.tokens, item.id))
        return {chunk: canonical(sorted(found)) for chunk, found in items.items()}


def empty_keys(
    hasher: Hasher, chunk_tokens: int, salt: str | None, tags: Mapping[str, str] | None, opaque: bool = False
) -> Keys:
    tenant = "" if salt is None else tenant_label(salt)
    if not isinstance(tags, Mapping | None):
        raise InputError(f"tags must be a mapping of strings, not {type(tags).__name__}")
    checked = {checked_str("a tag's name", k): checked_str(f"tag {k!r}", v) for k, v in (tags or {}).items()}
    return Keys(chunk_tokens, hasher, opaque=opaque, _seed=hasher(_SEED + canonical([salt, checked])), tenant=tenant)


def keys_from_digests(hasher: Hasher, chunk_tokens: int, digests: Iterable[bytes], tenant: str) -> Keys:
    """What plugins are shown of a prompt that was hashed in another process. Its tokens are not known here."""
    return Keys(chunk_tokens, hasher, tuple(digests), opaque=True, tenant=tenant)


def as_list(name: str, values: Any, most: int | None = None) -> list[Any]:
    """A list of the elements of an ordered collection, array or tensor, or of the first `most` of them."""
    if type(values) is list and (most is None or len(values) <= most):
        return values
    if getattr(values, "is_meta", False):
        raise InputError(f"{name} are on the meta device, and so have no values")
    elements = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(elements, str | bytes | bytearray | Set | Mapping) or not isinstance(elements, Iterable):
        raise InputError(f"{name} must be a list, not {type(elements).__name__}")
    return list(elements if most is None else islice(elements, most))


def _packed(ids: list[Any]) -> bytes:
    try:
        return pack_tokens(ids)
    except ValueError:
        # It takes only plain integers in range. This converts what else there is, or says what is wrong with it.
        return pack_tokens([_checked_token(position, token) for position, token in enumerate(ids)])


def _checked_token(position: int, token: object) -> int:
    if isinstance(token, list | tuple):
        raise InputError("tokens must be one prompt, not a batch: they have more than one dimension")
    if (value := as_int(token)) is None:
        raise InputError(f"token {token!r} at position {position} is not an integer")
    if not 0 <= value < 2**32:
        raise InputError(f"token {value} at position {position} is {'negative' if value < 0 else 'too large'}")
    return int(value)


def _opaque_bytes(keys: Iterable[Any]) -> Iterable[bytes]:
    for key in as_list("opaque keys", keys):
        if isinstance(key, bytes):
            yield b"b" + key
        elif isinstance(key, str):
            yield b"s" + key.encode("utf-8", "surrogatepass")
        else:
            raise InputError(f"an opaque key must be bytes or a string, not {type(key).__name__}")
