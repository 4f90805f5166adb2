"""`Cache`, where the Python API begins."""

import logging
import math
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from types import EllipsisType
from typing import Any

import msgspec

from kvplug.client.binding import Binding
from kvplug.client.blocks import Blocks, as_ranges
from kvplug.client.connections.embedded import EmbeddedService
from kvplug.client.groups import KV, layouts_of, memory_of
from kvplug.client.model import Model
from kvplug.client.runtime import Runtime
from kvplug.client.session import Session
from kvplug.config import Config, ConfigSource, load_config
from kvplug.core import calls
from kvplug.core.contents import Cleared, Listing
from kvplug.core.errors import InputError, UnavailableError, checked_int, checked_seconds, checked_str
from kvplug.core.keys import DIGEST_BYTES, Keys, Media, Tokens, as_list, canonical, empty_keys, portable, tenant_label
from kvplug.core.layout import Rank
from kvplug.core.namespace import Identity, Registration
from kvplug.core.status import Status
from kvplug.core.threads import refuse_in_callback
from kvplug.server.protocol import Offload, Offloaded

log = logging.getLogger("kvplug")

_UNLABELLED = "the first release and some adapters store no label; `clear(unlabelled=True)` removes them"


class Cache:
    """A KV cache. Open one, then `register` each model whose KV it will keep.

    `config` is a mapping, the path of a file, or a `Config`. Without it, KVPLUG_CONFIG or the defaults are used.

    - If the config has `server`, the cache is a client of that server.
    - Otherwise, with `private_server`, all processes that give the same name and config share a private server. The
      server ends when the last of them has left. If the config gives the pool no size, the size is chosen from
      `engine_kv_bytes`, which is the size of the engine's own cache in all those processes together.
    - With neither, the cache is embedded: the pool and the service live in this process.

    A cache and its models may be used from several threads.
    """

    def __init__(
        self, config: ConfigSource = None, *, private_server: str | None = None, engine_kv_bytes: int = 0
    ) -> None:
        name = None if private_server is None else checked_str("private_server", private_server)
        try:
            self._runtime = Runtime(load_config(config), name, checked_int("engine_kv_bytes", engine_kv_bytes, 0))
        except OSError as error:  # such as a lack of descriptors
            raise UnavailableError(f"cannot open the cache: {error}") from error

    @property
    def config(self) -> Config:
        """The config in effect, including the settings that a server has decided."""
        return self._runtime.service.config

    @property
    def server_id(self) -> str:
        """An id that is equal in caches that share a pool. It changes when the server restarts or first appears."""
        return self._runtime.service.id

    @property
    def address(self) -> str | None:
        """The address of the server, private or not, for `kvplug status --address`. None for an embedded cache."""
        return self._runtime.service.address

    @property
    def faults(self) -> dict[str, int]:
        """How many faults of each kind this process has had. Unlike `status`, this does not ask the server."""
        return self._runtime.faults.counts()

    def register(
        self,
        name: str,
        *,
        revision: str,
        kv: KV,
        engine: str = "",
        settings: Mapping[str, Any] | None = None,
        rank: Rank | None = None,
        chunk_tokens: int | None = None,
        align_tokens: int = 1,
        instance: str = "",
        local_ranks: int | None = None,
        set_apart: str = "",
        served_name: str = "",
    ) -> Model:
        """Register one rank of a model, and return the `Model` through which that rank looks up, loads and stores.

        These arguments enter the keys, so two engines share KV only if they agree on them:

        - `name` and `engine` name the model and the program that runs it.
        - `revision` is the version of the weights. It must change when they do.
        - `kv` is the rank's memory, as a `PagedKV`. It may instead be a `Layout`, to which `Model.bind` adds memory
          later. For a model with several groups, give a mapping from each group's name to one of those.
        - `settings` is whatever else changes the KV, as JSON values: the attention backend, quantisation, RoPE
          overrides, a draft model.
        - `rank` is this worker's place in the engine. The default is an engine with one rank.
        - `chunk_tokens` defaults to the config's. It is rounded up to a multiple of `align_tokens` and of every block
          size.

        These do not enter the keys:

        - `instance` names one running engine. `offload` needs it, and it keeps apart engines that differ in layout.
        - `local_ranks` is how many of the engine's ranks are on this host, so that the others are not reported missing.
        - `set_apart` is a reason for `status` to show, if the engine shares no KV because it uses tags of its own.
        - `served_name` is what the engine's users call the model. `status` shows it, and `clear` accepts it.
        """
        runtime = self._runtime
        runtime.check_open()
        if not isinstance(rank, Rank | None):
            raise InputError(f"rank must be a kvplug.Rank, not {type(rank).__name__}")
        identity = Identity(
            name=_text("name", name),
            revision=_text("revision", revision),
            engine=_text("engine", engine),
            settings=_canonical_settings(settings),
            hasher=self.config.hasher,
        )
        groups = layouts_of(kv)
        hint = self.config.chunk_tokens if chunk_tokens is None else checked_int("chunk_tokens", chunk_tokens, 1)
        unit = math.lcm(checked_int("align_tokens", align_tokens, 1), *(group.block_size for group in groups.values()))
        registration = Registration(
            identity=identity,
            chunk_tokens=hint + -hint % unit,
            groups=groups,
            rank=rank or Rank(),
            instance=_text("instance", instance),
            local_ranks=None if local_ranks is None else checked_int("local_ranks", local_ranks, 1),
            set_apart=_text("set_apart", set_apart),
            served_name=_text("served_name", served_name),
            process=os.getpid(),
        )
        memory = memory_of(kv, runtime.copier)
        for group in memory.values():
            group.copier.try_memory(group.kv)
        return Model(Binding(Session(runtime, registration), memory))

    def flush(self) -> None:
        """Wait for the stores and retrieves begun so far, and for the writes to backing tiers."""
        self._runtime.flush()

    def status(self) -> Status:
        """Return the service's status, with this process's faults added.

        Raises UnavailableError if the server is unreachable.
        """
        runtime = self._runtime
        runtime.check_open()
        refuse_in_callback()
        status: Status = runtime.service.connection().call(calls.GetStatus())
        return msgspec.structs.replace(status, faults={**status.faults, **runtime.faults.counts()})

    def clear(
        self,
        *,
        model: str | None = None,
        tier: str | None = None,
        tenant: str | EllipsisType = ...,
        unlabelled: bool = False,
        dry_run: bool = False,
    ) -> Cleared:
        """Remove cached KV, for every client. Without arguments, everything is removed.

        - `model` limits the clear to the model with that stored name or served name.
        - `tier` limits it to one tier.
        - `tenant` is a salt, and limits it to that tenant's chunks. The result says whether chunks without a tenant's
          label remain, since some of those may belong to the tenant.
        - `unlabelled` limits it to the chunks without a label.
        - `dry_run` counts the chunks, and removes nothing.

        Raises UnavailableError if the server does not answer, or its subclass ClearError if a tier does not confirm.
        """
        # None is the salt of a request that has no salt, so it must not be taken to mean every tenant.
        if tenant is None:
            raise InputError("tenant must be a salt, not None; for requests without a salt, give `unlabelled=True`")
        if unlabelled and tenant is not ...:
            raise InputError("give either `tenant` or `unlabelled`; to remove both, clear twice")
        label = "" if unlabelled else None if tenant is ... else tenant_label(checked_str("tenant", tenant))
        call = calls.Clear(_optional_text("model", model), _optional_text("tier", tier), label, bool(dry_run))
        self._runtime.check_open()
        self._runtime.drain()
        result: Cleared = self._runtime.service.connection().call(call)
        if result.unlabelled_may_remain and not dry_run:
            log.warning("chunks without a tenant's label remain, and some may be the erased tenant's: %s", _UNLABELLED)
        return result.check()

    def list_chunks(self, *, model: str | None = None, tier: str | None = None) -> Listing:
        """Count the chunks by tier, model, revision and tenant. This reads every header in the backing tiers."""
        call = calls.ListChunks(_optional_text("model", model), _optional_text("tier", tier))
        self._runtime.check_open()
        refuse_in_callback()
        listing: Listing = self._runtime.service.connection().call(call)
        return listing

    def keys(
        self,
        tokens: Tokens,
        *,
        chunk_tokens: int,
        salt: str | None = None,
        tags: Mapping[str, str] | None = None,
        media: Iterable[Media] = (),
    ) -> Keys:
        """Make a prompt's keys as `Model.keys` does, in a process that has registered no model.

        `status` shows each model's `chunk_tokens`.
        """
        self._runtime.check_open()
        empty = empty_keys(self._runtime.hasher, checked_int("chunk_tokens", chunk_tokens, 1), salt, tags)
        return empty.extend(tokens, media=media)

    def offload(
        self,
        model: str,
        export: str,
        keys: Keys | Iterable[bytes],
        blocks: Blocks,
        *,
        instance: str,
        seconds: float = 10,
    ) -> "Future[Offloaded]":
        """Ask the workers of one `instance` of a model to store blocks that they have offered with `Model.export`.

        `export` is the name that they gave. `keys` are the prompt's keys, or their digests. After `seconds`, the future
        is done even if some workers have not answered.

        While the server is unreachable, this call or its future raises UnavailableError.
        """
        runtime = self._runtime
        runtime.check_open()
        if isinstance(runtime.service, EmbeddedService):
            raise InputError("offloading is a request between processes, so it needs a server")
        digests = keys.digests if isinstance(keys, Keys) else as_list("keys", keys)
        if not all(isinstance(digest, bytes) and len(digest) == DIGEST_BYTES for digest in digests):
            raise InputError(f"keys must be a kvplug.Keys, or digests of {DIGEST_BYTES} bytes each")
        call = Offload(
            _text("model", model),
            _text("instance", instance),
            _text("export", export),
            digests,
            keys.chunk_tokens if isinstance(keys, Keys) else None,
            as_ranges(blocks),
            checked_seconds("seconds", seconds),
            keys.tenant if isinstance(keys, Keys) else "",
        )
        return runtime.service.connection().submit(call)

    def close(self) -> None:
        """Finish the transfers that have begun, then free the pool or leave the server. Closing twice is harmless."""
        self._runtime.close()

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def runtime_of(cache: Cache) -> Runtime:
    """Gives kvplug's own code the `Runtime` behind a public cache."""
    return cache._runtime  # noqa: SLF001


def _text(name: str, value: object) -> str:
    return portable(checked_str(name, value))


def _optional_text(name: str, value: object) -> str | None:
    return None if value is None else _text(name, value)


def _canonical_settings(settings: Mapping[str, Any] | None) -> str:
    if not isinstance(settings, Mapping | None):
        raise InputError(f"settings must be a mapping, not {type(settings).__name__}")
    try:
        return portable(canonical(dict(settings or {})).decode("utf-8", "surrogatepass"))
    except (TypeError, ValueError) as error:
        raise InputError(f"settings must hold only JSON values: {error}") from None
    except RecursionError:
        raise InputError("settings are nested too deeply") from None
