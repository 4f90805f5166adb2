"""What the engine's arguments say: whether it can be served, and what its KV depends on."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import kvplug
from kvplug.connector import Weights

_SETTINGS = "dtype attn_backend quant_config model_kwargs max_seq_len kv_cache_config.dtype"
# The load and checkpoint formats with which the engine reads the model's own files. An empty name is the default.
_OWN_LOAD_FORMATS = ("", "AUTO")
_OWN_CHECKPOINT_FORMATS = ("", "HF", "MISTRAL", "MISTRAL_LARGE_3")


class Engine:
    def __init__(self, llm_args: Any) -> None:
        self._args = llm_args
        self.name = str(llm_args.model)
        self.ranks: int = self._get("tensor_parallel_size") or 1
        self.block_size: int = self._get("kv_cache_config.tokens_per_block")
        self.has_manager_v2 = False
        self.asks_for_manager_v2 = self._get("kv_cache_config.use_kv_cache_manager_v2") is True
        self.chunks_prefill = bool(self._get("enable_chunked_prefill"))
        self.reuses_parts = self._get("kv_cache_config.enable_partial_reuse") is not False
        self.weights = Weights(self.name, self._get("revision"), from_files=self._reads_own_files())
        self.settings = {name: re.sub(r" at 0x\w+", "", str(self._get(name))) for name in _SETTINGS.split()}
        if self._get("force_dynamic_quantization"):  # only when set, so that the default's keys stay
            self.settings["force_dynamic_quantization"] = "True"
        whole = self._read_model_config()
        self._model = {**whole, **(whole.get("text_config") or {}), **(self._get("model_kwargs") or {})}
        self.is_latent = bool(self._model.get("kv_lora_rank"))
        self.vocabulary: int = self._model.get("vocab_size") or 2**32
        self.media_tokens = {
            value
            for name, value in self._model.items()
            if re.search("(image|img|video|audio|sound).*token_(id|index)$", name) and isinstance(value, int)
        }
        if not self.why_off():
            _refuse(next(self._unsupported(), None))

    def why_off(self) -> str | None:
        """Why no prefix may be reused, if none may."""
        backend = self._name("attn_backend")
        if backend == "VANILLA" or backend.startswith("FLASHINFER"):
            return f"TensorRT-LLM reuses no blocks with {backend} attention"
        if os.environ.get("FORCE_DETERMINISTIC") == "1":
            return "TensorRT-LLM reuses no blocks with FORCE_DETERMINISTIC=1"
        if not self._get("kv_cache_config.enable_block_reuse"):
            return (
                "kv_cache_config.enable_block_reuse is off. TensorRT-LLM turns it off by itself for some models, such "
                "as MLA on some GPUs or with some quantisations of the KV"
            )
        return None

    def check_single_pool(self, shape: tuple[int, ...]) -> None:
        """For cache manager V1, which hands over one tensor and does not say what is in it."""
        if self._name("scheduler_config.capacity_scheduler_policy") not in ("GUARANTEED_NO_EVICT", ""):
            _refuse("a scheduler policy other than GUARANTEED_NO_EVICT, with cache manager V1")
        if len(shape) != 4:
            raise kvplug.LayoutError(f"the KV has the shape {shape}, not [block, layer, K and V, content]")
        if shape[1] != (layers := self._model.get("num_hidden_layers", shape[1])):
            _refuse(f"a model of {layers} layers whose pool has {shape[1]}")
        if (width := self._token_width()) and shape[3] != width * self.block_size:
            raise kvplug.LayoutError(
                f"a block has {shape[3]} values a layer, which is not tokens_per_block={self.block_size} times {width}."
                f" The engine may have chosen {shape[3] // width}; set kv_cache_config.tokens_per_block to its choice"
            )

    def check_groups(self, groups: Any) -> None:
        if len(groups) != 1 or groups[0].window_size is not None:
            _refuse("sliding windows, or several groups of layers")

    def _token_width(self) -> int | None:
        model = self._model
        if self.is_latent:
            return int(model["kv_lora_rank"] + model.get("qk_rope_head_dim", 0))
        if not (heads := model.get("num_attention_heads")) or not isinstance(model.get("hidden_size"), int):
            return None
        own_heads = -(-(model.get("num_key_value_heads") or heads) // self.ranks)
        return int(own_heads * (model.get("head_dim") or model["hidden_size"] // heads))

    def _unsupported(self) -> Iterator[str]:
        get = self._get
        for name in ("pipeline_parallel_size", "context_parallel_size", "max_beam_width"):
            if (get(name) or 1) > 1:
                yield f"{name}={get(name)}"
        for name in (
            "enable_attention_dp",
            "speculative_config",
            "sparse_attention_config",
            "kv_cache_config.host_cache_size",
            "kv_cache_config.max_attention_window",
            # With a transceiver, some releases free the blocks of a request that is still being saved.
            "cache_transceiver_config.backend",
        ):
            if get(name):
                yield f"an engine with {name}"
        if self._name("kv_cache_config.dtype") == "NVFP4":
            yield "NVFP4 KV, whose scales lie in another pool"
        described = " ".join([*self._model, *map(str, self._model.get("layer_types") or ())])
        if re.search("mamba|linear_attention|hybrid_override_pattern|index_topk", described):
            yield "a model with recurrent layers or an index of its own"

    def _reads_own_files(self) -> bool:
        return (
            self._name("load_format") in _OWN_LOAD_FORMATS
            and self._name("checkpoint_format") in _OWN_CHECKPOINT_FORMATS
            and self._get("checkpoint_loader") is None
        )

    def _read_model_config(self) -> Mapping[str, Any]:
        """The model's config.json, or nothing.

        Without it, a wrong block size shows only in each request's number of blocks.
        """
        try:
            folder = kvplug.WeightFiles.find(self.name, revision=self.weights.revision).folder
            return dict(json.loads((folder / "config.json").read_bytes()))
        except (OSError, ValueError):
            return {}

    def _get(self, path: str) -> Any:
        """The engine's argument at a dotted path, or None if this release does not have it."""
        value = self._args
        for name in path.split("."):
            value = getattr(value, name, None)
        return value

    def _name(self, path: str) -> str:
        """An argument in upper case. The argument may be an enum's member or a string."""
        value = self._get(path)
        return str(getattr(value, "name", value or "")).upper()


def _refuse(reason: str | None) -> None:
    if reason:
        raise kvplug.ConfigError(f"kvplug cannot serve {reason}")
