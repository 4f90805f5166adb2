"""SGLang's own host pools and the backend over them, with no server."""

import json
import os
import secrets
from types import SimpleNamespace

import hicache_cpu_shim
import torch
from sglang.srt import runtime_context
from sglang.srt.arg_groups.lora_hook import check_lora_server_args
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host import dsa, mamba, mha, mla
from sglang.srt.server_args import ServerArgs
from sglang_process import IS_OLD, MODELS

from kvplug_sglang import KVPlugStorage
from kvplug_sglang.plugin import BACKEND

hicache_cpu_shim.install()
CPU = torch.device("cpu")


def resolved_arguments(**more):
    common = {"device": "cpu", "enable_hierarchical_cache": True, "hicache_storage_backend": "dynamic"}
    common["hicache_storage_backend_extra_config"] = json.dumps(BACKEND)
    arguments = ServerArgs(**{"model_path": str(MODELS / "llama"), **common, **more})
    arguments.resolve_once()
    check_lora_server_args(arguments)
    return arguments


def publish_arguments(**more):
    runtime_context.publish(resolved_arguments(**more), role="scheduler")


def _pointers(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64)


def _capacity(pages, page_size, layers):
    tokens = pages * page_size
    return {"device_capacity_tokens": page_size, "host_token_capacity": tokens, "start_layer": 0, "end_layer": layers}


def mha_pool(layout, pages=16, page_size=16, layers=3, heads=2, size=8, v_size=None):
    k, v = ([torch.zeros(page_size, heads, each, dtype=torch.bfloat16)] * layers for each in (size, v_size or size))
    buffers = info.KVBuffers(
        k=tuple(k), v=tuple(v), k_data_ptrs=_pointers(k), v_data_ptrs=_pointers(v), layout=info.KVBufferLayout.NHD
    )
    shape = {"page_size": page_size, "head_num": heads, "head_dim": size, "v_head_dim": v_size or size}
    described = info.MHABufferInfo(buffers=buffers, dtype=torch.bfloat16, device=CPU, **shape)
    kind = mha.AsymmetricMHATokenToKVPoolHost if v_size else mha.MHATokenToKVPoolHost
    return kind(described, 1, 0, page_size, layout, False, **_capacity(pages, page_size, layers))


def mla_pool(layout):
    rows = (torch.zeros(16, 1, 24, dtype=torch.bfloat16),) * 3
    shape = {"page_size": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "kv_cache_dim": 24, "device_layer_num": 3}
    described = info.MLABufferInfo(
        buffers=rows, data_ptrs=_pointers(rows), layer_indices=(0, 1, 2), dtype=torch.bfloat16, device=CPU, **shape
    )
    return mla.MLATokenToKVPoolHost(described, 1, 0, 16, layout, False, target_layer_num=3, **_capacity(16, 16, 3))


def mamba_pool(layout, extra=False):
    described = info.MambaStateBufferInfo(
        temporal=torch.zeros(2, 8, 4, 8),
        conv=(torch.zeros(2, 8, 3, 4, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(8, 6),) * extra,
    )
    return mamba.MambaPoolHost(described, 2, 0, device_capacity=8, pin_memory=False, layout=layout)


def _old_indexer_pool(layout):
    """In 0.5.23 it is built from a device pool, of which this has the fields that it reads."""
    shape = {"page_size": 16, "index_page_size": 16, "index_head_dim": 128, "quant_block_size": 128}
    layers = {"start_layer": 0, "end_layer": 2, "layer_num": 2, "skip_topk_layers": [False] * 2}
    rows = [torch.zeros(2, 16 * 132, dtype=torch.uint8)] * 2
    device = SimpleNamespace(
        index_k_with_scale_buffer=rows, store_dtype=torch.bfloat16, device="cpu", layer_shard_enabled=False
    )
    vars(device).update(shape, **layers)
    return dsa.DSAIndexerPoolHost(dsa.make_dsa_indexer_pool_decl(device), mla_pool(layout), pin_memory=False)


def indexer_pool(layout):
    if IS_OLD:
        return _old_indexer_pool(layout)
    kind = info.IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    rows = (torch.zeros(2, kind.page_bytes(16), dtype=torch.uint8),) * 2
    return dsa.DSAIndexerPoolHost(
        info.IndexKeyBufferInfo(page_size=16, buffers=rows, compress_ratio=1, key_layout=kind),
        layer_mapping={0: 0, 1: 1},
        target_device_layer_num=2,
        num_host_pages=16,
        transfer_page_size=16,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.bfloat16,
        pin_memory=False,
    )


def storage_config(extra, **more):
    ranks = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1}
    flags = {"is_mla_model": False, "enable_storage_metrics": False, "is_page_first_layout": False}
    return HiCacheStorageConfig(**{**ranks, **flags, "model_name": "model", **more}, extra_config=extra)


def attach(config, pools, run=None, **more):
    """As SGLang's controller does, in an engine of its own unless `run` names one."""
    os.environ["SGLANG_RUN_ID"] = run or secrets.token_hex(8)
    backend = KVPlugStorage(storage_config({**BACKEND, **config}, **more), {})
    backend.register_mem_pool_host(pools["kv"])
    for name, pool in pools.items():
        backend.register_mem_host_pool_v2(pool, name)
    backend.on_host_pools_registered()
    return backend


def slots(pool, pages):
    return (torch.tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).flatten()
