"""`generate`, with prefixes loaded from kvplug instead of computed."""

import logging
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import kvplug
from kvplug.connector import warn_if_not_shared
from kvplug.segments import checked_segments
from kvplug_transformers import identity
from kvplug_transformers.by_layer import LoadFailedError, StreamerAfterPrompt, wait_in_each
from kvplug_transformers.call import Call
from kvplug_transformers.segments import PromptSegments, Segments
from kvplug_transformers.tensors import CACHE_ARGUMENT, CacheShape, as_blocks, attention_layers, first_row

log = logging.getLogger("kvplug")


@dataclass
class _Registered:
    """The model in one state of its weights and settings."""

    model: kvplug.Model
    shape: CacheShape
    settings: dict[str, Any]
    segments: Segments | str | None = None
    """None until a call has segments. Then the model's `Segments`, or the reason why it cannot use them."""

    def close(self) -> None:
        if isinstance(self.segments, Segments):
            self.segments.store.close()
        self.model.close()


class CachedGenerator:
    """Runs a causal language model's `generate`, reusing the KV of any prefix that `cache` has seen.

    The keys include a hash of the weights, unless `revision` is given to name them. They also include the model's path,
    unless `model_name` or the config's `model_name` replaces it. Safe from several threads.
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

    @property
    def approximate_tokens(self) -> int:
        """How many of the `reused_tokens` came from segments."""
        return getattr(self._last, "approximate_tokens", 0)

    @property
    def segments_not_used(self) -> str | None:
        """Why this thread's last `generate` was given segments and could not use them."""
        return getattr(self._last, "segments_not_used", None)

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: Any = None,
        *,
        salt: str | None = None,
        tags: Mapping[str, str] | None = None,
        segments: Iterable[tuple[int, int]] | None = None,
        **arguments: Any,
    ) -> Any:
        """Takes the arguments of `model.generate`, and returns its result.

        A call that cannot use the cache runs without it, and the log says why.

        `segments` are the (start, end) tokens of documents, whose KV may be taken from any earlier prompt that had
        them. The answer is then approximate.
        """
        vars(self._last).clear()
        input_ids: Any = arguments.pop("input_ids", None) if inputs is None else inputs
        arguments["generation_config"] = generation_config
        call = Call(self.model, input_ids, arguments)
        has_ranges = segments is not None and isinstance(input_ids, torch.Tensor)
        ranges = checked_segments(segments, input_ids.shape[-1]) if has_ranges else []
        if obstacle := call.obstacle():
            self._report(f"a call of generate runs without kvplug: {obstacle}")
            self._last.segments_not_used = None if segments is None else f"the call runs without kvplug: {obstacle}"
            return self.model.generate(input_ids, **arguments)

        registered = self._current()
        keys = registered.model.keys(input_ids[0], salt=salt, tags=tags)
        shared = self._segments_of(registered) if ranges else None
        documents = shared and PromptSegments(shared, input_ids, ranges, salt, tags)
        arguments["attention_mask"] = torch.ones_like(input_ids)
        try:
            # Segments take forward passes of their own, which a failed load would make useless.
            state = self._load(registered, keys, call.rows, by_layer=documents is None)
            self._last.reused_tokens = state.get_seq_length()
            if documents:
                documents.extend(state, call.rows)
                self._last.approximate_tokens = sum(map(len, documents.loaded))
                self._last.reused_tokens += self._last.approximate_tokens
            output = self.model.generate(input_ids, **{**arguments, CACHE_ARGUMENT: state})
        except LoadFailedError:
            state = self._load(registered, keys, call.rows, by_layer=False)
            self._last.reused_tokens = state.get_seq_length()
            if arguments.get("streamer") is not None:
                arguments["streamer"] = StreamerAfterPrompt(arguments["streamer"])
            output = self.model.generate(input_ids, **{**arguments, CACHE_ARGUMENT: state})

        # Store the answer too, so that a chat's next turn hits. Several rows have only the prompt in common.
        if call.rows == 1:
            keys = keys.extend(getattr(output, "sequences", output)[0, input_ids.shape[1] : -1])
        exact = documents.loaded[0].start if documents and documents.loaded else state.get_seq_length()
        self._save(registered.model, keys, state, exact)
        if documents:
            documents.save(state)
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
                    self._registrations.pop().close()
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

    def _segments_of(self, registered: _Registered) -> Segments | None:
        with self._lock:
            if registered.segments is None:
                recomputed = self._cache.config.segment_recompute_tokens
                try:
                    registered.segments = Segments(self.model, registered.model, registered.shape, recomputed)
                except kvplug.LayoutError as error:
                    registered.segments = f"this {type(self.model).__name__} cannot move KV: {error}"
                except kvplug.ConfigError:
                    registered.segments = "the pool is too small for one chunk of a segment"
                except kvplug.UnavailableError as error:  # the next call tries again
                    return self._without_segments(str(error))
        found = registered.segments
        return found if isinstance(found, Segments) else self._without_segments(found)

    def _without_segments(self, reason: str) -> Segments | None:
        self._report(f"segments are computed exactly: {reason}")
        self._last.segments_not_used = reason
        return None

    def _load(self, registered: _Registered, keys: kvplug.Keys, rows: int, *, by_layer: bool) -> Any:
        """A cache with the prompt's exact prefix. With `by_layer`, its first use may raise LoadFailedError."""
        model, shape = registered.model, registered.shape
        # The last token is always computed: its logits give the first new one.
        most = keys.tokens + keys.tail_tokens - 1
        with model.lookup(keys) as hit:
            if not min(hit.tokens, most):
                return shape.empty_cache()
            tensors, blocks = shape.empty_tensors(hit.tokens), range(hit.tokens // model.chunk_tokens)
            bound = model.bind(as_blocks(tensors, model.chunk_tokens))
            if by_layer:
                state = shape.filled_cache(tensors, min(hit.tokens, most), rows)
                wait_in_each(attention_layers(state), bound.retrieve(hit, blocks, by_layer=True), hit.tokens)
                return state
            tokens = min(bound.retrieve(hit, blocks).result().tokens, most)
        return shape.filled_cache(tensors, tokens, rows) if tokens else shape.empty_cache()

    def _save(self, model: kvplug.Model, keys: kvplug.Keys, state: Any, exact_tokens: int) -> None:
        end = min(keys.tokens, exact_tokens)
        if end >= model.chunk_tokens:
            kv = as_blocks(first_row(state), model.chunk_tokens)
            # Wait for the store, so that the very next call hits.
            model.bind(kv).store(keys, range(kv.block_count), end=end).result()

    def _report(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            log.warning("%s", message)
