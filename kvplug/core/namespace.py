"""The namespace of a key: a hash of everything that decides a chunk's bytes, other than the prompt."""

from functools import cache

import msgspec

from kvplug.core.errors import LayoutError
from kvplug.core.keys import NAMESPACE_BYTES, fingerprint
from kvplug.core.layout import Layout, Rank, TpSlice

MODEL_PREFIX_BYTES = 8

# The fields that every key of format 1 covers. Changing these lists would lose every stored chunk.
_IDENTITY_FIELDS = ("name", "revision", "engine", "settings", "hasher")
_LAYOUT_FIELDS = (
    "block_size",
    "block_bytes",
    "dtype",
    "arrangement",
    "format",
    "kind",
    "window",
    "replicated",
    "layers",
)
_RANK_FIELDS = ("tp", "tp_size", "pp", "pp_size", "cp", "cp_size")


def model_prefix(name: str) -> bytes:
    """What all the keys of the models with this name begin with."""
    return fingerprint(name)[:MODEL_PREFIX_BYTES]


class Identity(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What all the ranks of an engine have in common."""

    name: str
    revision: str
    engine: str = ""
    settings: str = "{}"
    """Canonical JSON."""
    hasher: str


class Registration(msgspec.Struct, frozen=True, kw_only=True):
    """What one rank tells the service about its KV."""

    identity: Identity
    chunk_tokens: int
    groups: dict[str, Layout]
    rank: Rank = Rank()
    purpose: str = ""
    """"tails" or "segments" for an engine's extra registration that stores those. Not part of any key."""
    instance: str = ""
    """Names the running engine, so that the ranks of two equal engines are kept apart. Not part of any key."""
    local_ranks: int | None = None
    """How many of the engine's ranks use this service, if the others are on other hosts. Not part of any key."""
    looks_up_for_host: bool = False
    """Whether a hit here needs only the `local_ranks`, since the engine asks its other hosts too.

    Not part of any key.
    """
    set_apart: str = ""
    """Why the engine shares no KV, if that is for a reason that only the engine knows. Not part of any key."""
    served_name: str = ""
    """What the engine's users call the model. Not part of any key."""
    process: int = 0
    """The id of the registering process, as seen inside its own container. Not part of any key."""

    def __post_init__(self) -> None:
        if not self.groups:
            raise LayoutError("a model needs at least one group of KV")
        for name, layout in self.groups.items():
            if self.chunk_tokens < 1 or self.chunk_tokens % layout.block_size:
                raise LayoutError(f"a chunk of {self.chunk_tokens} tokens is not whole blocks of group {name!r}")
            if self.rank.pp_size > 1 and not layout.layers:
                raise LayoutError(f"group {name!r} must name its `layers`: pipelines can be split in many ways")
            if (part := layout.tp_slice) and not _is_on_rank(part, self.rank):
                raise LayoutError(f"group {name!r} is slice {part.index} of {part.count}, which is not on {self.rank}")

    def namespace(self, group: str, *, untrimmed: bool = False) -> bytes:
        layout = msgspec.structs.replace(self.groups[group], trimmed_regions=()) if untrimmed else self.groups[group]
        rank = msgspec.structs.replace(self.rank, tp=0) if layout.replicated else self.rank
        if layout.tp_slice:
            rank = msgspec.structs.replace(rank, tp=0, tp_size=1)
        described = [
            _hashed_fields(self.identity, _IDENTITY_FIELDS),
            _hashed_fields(layout, _LAYOUT_FIELDS),
            _hashed_fields(rank, _RANK_FIELDS),
        ]
        digest = fingerprint([self.chunk_tokens, group, *described])
        return (model_prefix(self.identity.name) + digest)[:NAMESPACE_BYTES]


def _is_on_rank(part: TpSlice, rank: Rank) -> bool:
    if part.count >= rank.tp_size:
        return part.count % rank.tp_size == 0 and part.index * rank.tp_size // part.count == rank.tp
    return rank.tp_size % part.count == 0 and rank.tp * part.count // rank.tp_size == part.index


def _hashed_fields(value: msgspec.Struct, always: tuple[str, ...]) -> dict[str, object]:
    """The fields to hash.

    One that is not in `always` counts only if it is set, so that adding a field changes no key.
    """
    defaults = _defaults(type(value))
    return {
        name: msgspec.structs.astuple(field) if isinstance(field, msgspec.Struct) else field
        for name, field in msgspec.structs.asdict(value).items()
        if name in always or field != defaults[name]
    }


@cache
def _defaults(kind: type[msgspec.Struct]) -> dict[str, object]:
    return {
        field.name: field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        for field in msgspec.structs.fields(kind)
    }
