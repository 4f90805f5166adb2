"""What crosses the sockets: typed msgpack, and no KV. docs/server.md describes the exchange."""

from typing import Any, TypeAlias

import msgspec

from kvplug.assembly import DirectChoice
from kvplug.config import Config
from kvplug.core import calls, errors
from kvplug.core.calls import Call, Count, Digests, Seconds
from kvplug.core.errors import KVPlugError, ProtocolError
from kvplug.core.keys import fingerprint
from kvplug.core.layout import Rank
from kvplug.core.ranges import Ranges

PROTOCOL_VERSION = 1
MOST_MESSAGE_BYTES = 64 * 1024**2
"""A store of 10M tokens in chunks of 16 takes about 25 MB."""

_DECIDED_BY_SERVER = ("tiers", "hasher", "eviction", "hold_seconds", "backing", "drain_seconds")
_ERRORS = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, KVPlugError)
}


class _Versioned(msgspec.Struct, frozen=True, array_like=True):
    """Every message of every version begins like this."""

    version: int


class Hello(_Versioned, frozen=True):
    """The link socket's first message, with no length before it. The first tier's file descriptors come with it."""

    epoch: Count
    client: Count
    tier: str
    settings: dict[str, Any]
    """What a client adopts."""
    fingerprints: dict[str, bytes]
    """Of what the server decides. The values themselves may hold passwords."""
    direct: DirectChoice | None = None
    pool_bytes: Count = 0


class Ping(Call, frozen=True):
    pass


class Cancel(Call, frozen=True):
    """The request still gets its reply."""

    request: Count


class Offloaded(msgspec.Struct, frozen=True):
    """The first `tokens` of the prompt are cached on every rank. `refusals` say why ranks did not take part."""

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


class OffloadPush(msgspec.Struct, frozen=True, array_like=True, tag="offload"):
    job: Count
    request: Offload


class RankOffloaded(msgspec.Struct, frozen=True, array_like=True):
    rank: Rank
    refusal: str | None = None


class OffloadDone(Call, frozen=True):
    job: Count
    ranks: list[RankOffloaded]


AnyCall: TypeAlias = (
    calls.Register
    | calls.Unregister
    | calls.Lookup
    | calls.Settle
    | calls.Claim
    | calls.Release
    | calls.Exists
    | calls.Read
    | calls.Reserve
    | calls.Commit
    | calls.BeginWrite
    | calls.Note
    | calls.ReportPinning
    | calls.TakeChanges
    | calls.Flush
    | calls.Clear
    | calls.GetStatus
    | Ping
    | Cancel
    | Offload
    | OffloadDone
)


class Header(_Versioned, frozen=True):
    epoch: Count
    client: Count
    id: Count
    """Chosen by the client, from 1 up."""


class Request(Header, frozen=True):
    call: AnyCall


class Reply(_Versioned, frozen=True):
    epoch: Count
    id: Count
    """0 for a push, and for an error about a message that had no readable id."""
    error: tuple[str, str] | None
    result: msgspec.Raw

    def exception(self) -> KVPlugError | None:
        return _ERRORS.get(self.error[0], KVPlugError)(self.error[1]) if self.error else None


encode = msgspec.msgpack.encode
_DECODERS: dict[Any, msgspec.msgpack.Decoder[Any]] = {}


def decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    """Raises ProtocolError, and nothing else, for what is not a `kind` of this version."""
    if kind not in _DECODERS:
        _DECODERS[kind] = msgspec.msgpack.Decoder(kind)
    try:
        return _DECODERS[kind].decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {str(error)[:300]}") from None


def decode_message(data: bytes, kind: Any) -> Any:
    if len(data) > MOST_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {len(data)} bytes is past the limit of {MOST_MESSAGE_BYTES}")
    try:
        message = decode(data, kind)
    except ProtocolError:
        _check_version(decode(data, _Versioned))
        raise
    _check_version(message)
    return message


def reply(epoch: int, request: int, result: object = None, error: KVPlugError | None = None) -> bytes:
    failure = (type(error).__name__, str(error)) if error else None
    return encode(Reply(PROTOCOL_VERSION, epoch, request, failure, msgspec.Raw(encode(result))))


def fingerprints(config: Config) -> dict[str, bytes]:
    return {key: fingerprint(msgspec.to_builtins(getattr(config, key), enc_hook=str)) for key in _DECIDED_BY_SERVER}


def overruled(config: Config, hello: Hello) -> list[str]:
    """The keys that a client's config sets, and the server decides otherwise."""
    ours = fingerprints(config)
    return [key for key in config.given if ours.get(key) != hello.fingerprints.get(key)]


def _check_version(message: _Versioned) -> None:
    if message.version != PROTOCOL_VERSION:
        raise ProtocolError(
            f"the message has protocol version {message.version}, and this kvplug speaks {PROTOCOL_VERSION}: "
            "run the same release in the server and its clients"
        )
