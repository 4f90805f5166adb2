"""What crosses the sockets: typed msgpack, and no KV. docs/protocol.md describes the exchange."""

import functools
import operator
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
import msgspec.inspect

from kvplug.assembly import WorkerTierChoice
from kvplug.config import Config
from kvplug.core import errors
from kvplug.core.calls import Call, Count, Digests, Tenant
from kvplug.core.errors import KVPlugError, ProtocolError
from kvplug.core.keys import fingerprint
from kvplug.core.layout import Rank
from kvplug.core.ranges import Ranges
from kvplug.core.service import HANDLERS
from kvplug.core.terms import Seconds
from kvplug.server.unknown import without_unknown

PROTOCOL_VERSION = 2
"""This number must not change. docs/protocol.md says how messages may grow, and tests/data has the frozen messages."""
NO_ID = 0
"""In a request, it says that no reply is wanted. In a reply, it marks a push, or an error that answers no known id."""

_DECIDED_BY_SERVER = (
    "tiers",
    "hasher",
    "eviction",
    "hold_seconds",
    "backing",
    "drain_seconds",
    "max_age_seconds",
    "tenant_share",
    "retain_share",
)
_ERRORS = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, KVPlugError)
}


class VersionError(ProtocolError):
    """The peer speaks another version of the protocol."""


class _Versioned(msgspec.Struct, frozen=True, array_like=True):
    """Every message of every version begins like this."""

    version: int


class Hello(_Versioned, frozen=True):
    """The server's first message, with no length before it. The pool's file descriptors come with it."""

    tier: str
    settings: dict[str, Any]
    """The settings that a client adopts."""
    fingerprints: dict[str, bytes]
    """A fingerprint of each setting that the server decides. The values are not sent, since they may hold passwords."""
    worker_tier: WorkerTierChoice | None = None
    pool_bytes: Count = 0
    id: str = ""
    """A random text, then `@` and the `Address.place`. Two clients have the same server if their ids are equal."""


class Ping(Call, frozen=True):
    pass


class Cancel(Call, frozen=True):
    """Asks the server to stop waiting on behalf of an earlier request. That request still gets its reply."""

    request: Count


class Offloaded(msgspec.Struct, frozen=True):
    """The result of `Cache.offload`: the prompt's first `tokens` are cached on every rank.

    `refusals` say why some ranks did not take part.
    """

    tokens: int
    refusals: list[str] = []


class Offload(Call, frozen=True):
    answer = Offloaded
    model: str
    instance: str
    export: str
    digests: Digests
    chunk_tokens: Count | None
    blocks: Ranges | dict[str, Ranges]
    seconds: Seconds
    tenant: Tenant = ""


class OffloadPush(msgspec.Struct, frozen=True, array_like=True, tag="offload"):
    job: Count
    request: Offload


class RankOffloaded(msgspec.Struct, frozen=True, array_like=True):
    rank: Rank
    refusal: str | None = None


class OffloadDone(Call, frozen=True):
    job: Count
    ranks: list[RankOffloaded]


if TYPE_CHECKING:
    AnyCall: TypeAlias = Call
else:
    AnyCall = functools.reduce(operator.or_, [*HANDLERS, Ping, Cancel, Offload, OffloadDone])


class _Numbered(_Versioned, frozen=True):
    id: Count
    """Chosen by the client, from 1 up."""


class _Tagged(msgspec.Struct, frozen=True, array_like=True):
    tag: str


class WireRequest(_Numbered, frozen=True):
    call: AnyCall


class WireReply(_Numbered, frozen=True):
    error: tuple[str, str] | None
    result: msgspec.Raw

    def exception(self) -> KVPlugError | None:
        return _ERRORS.get(self.error[0], KVPlugError)(self.error[1]) if self.error else None


encode = msgspec.msgpack.encode
_DECODERS: dict[Any, msgspec.msgpack.Decoder[Any]] = {}


def decode(data: bytes | bytearray | msgspec.Raw, kind: Any) -> Any:
    """Decodes a `kind`. Data that is not a valid `kind` raises ProtocolError, and never another error."""
    if kind not in _DECODERS:
        _DECODERS[kind] = msgspec.msgpack.Decoder(kind)
    try:
        return _DECODERS[kind].decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {str(error)[:300]}") from None


def decode_answer(data: msgspec.Raw, kind: Any) -> Any:
    """Like `decode`, but drops the entries that only a later release knows."""
    try:
        return decode(data, kind)
    except ProtocolError as malformed:
        try:
            known = encode(without_unknown(decode(data, Any), msgspec.inspect.type_info(kind)))
        except (ValueError, RecursionError):
            raise malformed from None
    return decode(known, kind)


def decode_push(data: msgspec.Raw) -> OffloadPush | None:
    """Decodes a push. Returns None for a kind of push that only a later release knows."""
    return decode(data, OffloadPush) if decode(data, _Tagged).tag == OffloadPush.__struct_config__.tag else None


def decode_message(data: bytes | bytearray, kind: Any) -> Any:
    try:
        message = decode(data, kind)
    except ProtocolError:
        _check_version(decode(data, _Versioned))
        raise
    _check_version(message)
    return message


def id_of(message: bytes | bytearray) -> int:
    """Returns the id of a message that may be malformed, or NO_ID if even the id cannot be read."""
    try:
        return int(decode(message, _Numbered).id)
    except ProtocolError:
        return NO_ID


def encode_reply(request: int, result: object) -> bytes:
    """Encodes a `WireReply`. If `result` is an error, it goes into the reply's `error`."""
    if isinstance(result, KVPlugError):
        name = next(kind.__name__ for kind in type(result).__mro__ if _ERRORS.get(kind.__name__) is kind)
        return encode((PROTOCOL_VERSION, request, (name, str(result)), None))
    return encode((PROTOCOL_VERSION, request, None, result))


def fingerprints(config: Config) -> dict[str, bytes]:
    return {key: fingerprint(msgspec.to_builtins(getattr(config, key), enc_hook=str)) for key in _DECIDED_BY_SERVER}


def overruled(config: Config, hello: Hello) -> list[str]:
    """Returns the keys that a client's config sets, but for which the server has decided on another value."""
    ours = fingerprints(config)
    return [key for key in config.given if key in ours and ours[key] != hello.fingerprints.get(key, ours[key])]


def _check_version(message: _Versioned) -> None:
    if message.version != PROTOCOL_VERSION:
        first = ". Version 1 is the first release's, which works with no later one" if message.version == 1 else ""
        raise VersionError(
            f"the message has protocol version {message.version}, and this kvplug speaks {PROTOCOL_VERSION}: "
            f"run the same release in the server and its clients{first}"
        )
