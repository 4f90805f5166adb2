"""`generate`, with prefixes loaded from kvplug instead of computed."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

import kvplug
from kvplug.connector import warn_if_not_shared
from kvplug_transformers import identity
from kvplug_transformers.call import Call
from kvplug_transformers.tensors import CACHE_ARGUMENT, CacheShape, as_blocks, first_row

log = logging.getLogger("kvplug")


@dataclass(frozen=True)
class _Registered:
    """The model in one state of its weights and settings."""

    model: kvplug.Model
    shape: CacheShape
    settings: dict[str, Any]


class CachedGenerator:
    """Runs a causal language model's `generate`, reusing the KV of any prefix that `cache` has seen.

    The weights are hashed, unless `revision` vouches for them. `model_name`, or else the config's, replaces the model's
    path in the keys. Safe from several threads.
    """

    def __init__(
        self, model: Any, cache: kvplug.Cache, *, revision: str | None = None, model_name: str | None = None
    ) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
            raise kvplug.InputError(f"model must be a transformers model that generates, not {type(model).__name__}")
        if not isinstance(cache, kvplug.Cache):
            raise kvplug.InputError(f"cache must be a kvplug.Cache, not {type(cache).__name__}")
        if model.training:
            raise kvplug.InputError("the model is in training mode, where dropout changes the KV; call model.eval()")
        self.model: Any = model
        self._cache = cache
        self._lock = threading.Lock()
        self._last = threading.local()
        self._reported: set[str] = set()
        self._registrations: list[_Registered] = []
        self._stamp: object = identity.weights_stamp(model)
        self._revision = revision
        self._given_name = model_name or cache.config.model_name
        self._current()
        warn_if_not_shared(cache, self._name(), self._revision or "")

    @property
    def reused_tokens(self) -> int:
        """How many tokens of its prompt this thread's last `generate` did not compute."""
        return getattr(self._last, "reused_tokens", 0)

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: Any = None,
        *,
        salt: str | None = None,
        tags: Mapping[str, str] | None = None,
        **arguments: Any,
    ) -> Any:
        """As `model.generate`. A call that cannot use the cache runs without it, and the log says why."""
        self._last.reused_tokens = 0
        input_ids: Any = arguments.pop("input_ids", None) if inputs is None else inputs
        arguments["generation_config"] = generation_config
        call = Call(self.model, input_ids, arguments)
        if obstacle := call.obstacle():
            self._report(obstacle)
            return self.model.generate(input_ids, **arguments)

        registered = self._current()
        keys = registered.model.keys(input_ids[0], salt=salt, tags=tags)
        # The last token is always computed: its logits give the first new one.
        state, self._last.reused_tokens = self._load(registered, keys, input_ids.shape[1] - 1, call.rows)
        mask = torch.ones_like(input_ids)
        output = self.model.generate(input_ids, **{**arguments, "attention_mask": mask, CACHE_ARGUMENT: state})

        # The answer too, so that a chat's next turn hits. With several rows, only the prompt is common to them.
        if call.rows == 1:
            keys = keys.extend(getattr(output, "sequences", output)[0, input_ids.shape[1] : -1])
        self._save(registered.model, keys, state)
        return output

    def refresh(self) -> None:
        """Hash the weights again. Needed only after an edit to a few of them through `.data`."""
        with self._lock:
            self._stamp = None

    def _current(self) -> _Registered:
        with self._lock:
            stamp = identity.weights_stamp(self.model)
            settings = identity.settings(self.model, without_paths=self._given_name is not None)
            if stamp != self._stamp:
                self._stamp, self._revision = stamp, None
                while self._registrations:
                    self._registrations.pop().model.close()
            # Switching between adapters goes back to an earlier registration.
            for registered in self._registrations:
                if registered.settings == settings:
                    return registered
            self._registrations.append(self._register(settings))
            return self._registrations[-1]

    def _name(self) -> str:
        return str(self._given_name or self.model.config.name_or_path or self.model.config.model_type)

    def _register(self, settings: dict[str, Any]) -> _Registered:
        shape = CacheShape(self.model)
        if self._revision is None:
            self._revision = identity.weights_digest(self.model)
        block_size = self._cache.config.chunk_tokens
        model = self._cache.register(
            self._name(),
            revision=self._revision,
            kv=as_blocks(shape.empty_tensors(block_size), block_size),
            engine="transformers",
            settings=settings,
        )
        return _Registered(model, shape, settings)

    def _load(self, registered: _Registered, keys: kvplug.Keys, most: int, rows: int) -> tuple[Any, int]:
        model, shape = registered.model, registered.shape
        with model.lookup(keys) as hit:
            if hit.tokens:
                tensors = shape.empty_tensors(hit.tokens)
                bound = model.bind(as_blocks(tensors, model.chunk_tokens))
                loaded = bound.retrieve(hit, range(hit.tokens // model.chunk_tokens)).result()
                if tokens := min(loaded.tokens, most):
                    return shape.filled_cache(tensors, tokens, rows), tokens
        return shape.empty_cache(), 0

    def _save(self, model: kvplug.Model, keys: kvplug.Keys, state: Any) -> None:
        end = min(keys.tokens, state.get_seq_length())
        if end >= model.chunk_tokens:
            kv = as_blocks(first_row(state), model.chunk_tokens)
            # Waited for, so that the very next call hits.
            model.bind(kv).store(keys, range(kv.block_count), end=end).result()

    def _report(self, obstacle: str) -> None:
        if obstacle not in self._reported:
            self._reported.add(obstacle)
            log.warning("a call of generate runs without kvplug: %s", obstacle)
