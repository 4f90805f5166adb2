"""The namespaces that the release of format 1 derives. A change here loses every user's stored chunks.

Each adapter's tests pin the keys that come through it.
"""

import json
from pathlib import Path

import msgspec
import pytest
import torch

import kvplug
from kvplug.core.namespace import Identity, Registration

RELEASED = Path(__file__).parents[1] / "data/namespaces-v1.json"
SIZES = {"L": 3, "B": 6, "H": 2, "N": 4, "C": 8}
# vLLM's layouts, from the outermost axis to the innermost: layer, block, head, token and content.
ORDERS = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"]


def layers(order="LBNHC", dtype=torch.bfloat16, storage_each=False):
    whole = torch.zeros([SIZES[axis] for axis in order], dtype=dtype)
    views = whole.permute([order.index(axis) for axis in "LBHNC"]).unbind()
    # As a growable cache on a GPU gives them: the same addresses, but each layer with a storage of its own.
    return [torch.from_dlpack(view) for view in views] if storage_each else list(views)


def paged(tensors=None, **options):
    return kvplug.PagedKV(tensors or layers(), 4, **options)


def regions():
    tensor = torch.zeros(2, 6, 64, dtype=torch.uint8)
    halves = [kvplug.Region(tensor, half * 6 * 64, 64, 64) for half in range(2)]
    return kvplug.PagedKV.from_regions(halves, 4, block_count=6, format="k, v")


CASES = {
    **{order: {"kv": paged(layers(order))} for order in ORDERS},
    **{f"{order}, a storage each": {"kv": paged(layers(order, storage_each=True))} for order in ORDERS},
    "separate tensors": {"kv": paged([layer.clone() for layer in layers()])},
    "split blocks": {"kv": paged([layer.unflatten(0, (3, 2)) for layer in layers()])},
    "regions": {"kv": regions()},
    "fp8 on a GPU": {"kv": paged(layers(dtype=torch.uint8), format="NVIDIA H100 (9, 0) FlashAttentionBackend")},
    "window": {"kv": paged(window=10)},
    "recurrent": {"kv": paged(recurrent=True)},
    "hybrid": {"kv": {"0": paged(), "1": paged(window=7), "state": paged(recurrent=True)}},
    "rank 5 of 8": {"kv": paged(), "rank": kvplug.Rank(tp=5, tp_size=8)},
    "replicated": {"kv": paged(replicated=True), "rank": kvplug.Rank(tp=5, tp_size=8)},
    "every axis": {
        "kv": paged(layers=[3, 4, "é"]),
        "rank": kvplug.Rank(tp=1, tp_size=2, pp=2, pp_size=3, cp=1, cp_size=4),
    },
    "settings": {"kv": paged(), "engine": "vllm", "settings": {"b": [1, None], "a": "模型"}, "instance": "no part"},
    "chunk size": {"kv": paged(), "chunk_tokens": 30},
}


def namespaces(case):
    with kvplug.Cache({"tiers": [{"type": "cpu", "size": "1MiB"}]}) as cache:
        model = cache.register("org/model", revision="1", **CASES[case])
        keys = model.keys(range(256))
        return {group: model.chunk_keys(keys, group=group)[0].namespace.hex() for group in model.layouts}


@pytest.mark.parametrize("case", CASES)
def test_the_namespace_is_the_releases(case):
    assert namespaces(case) == json.loads(RELEASED.read_text())[case]


@pytest.mark.parametrize(("default", "value"), [(None, 0), (0, 1), ([], ["a"])])
@pytest.mark.parametrize("kind", [Identity, kvplug.Layout, kvplug.Rank])
def test_a_new_field_is_in_the_namespace_only_when_it_is_set(kind, default, value):
    released = {
        Identity: Identity(name="model", revision="1", hasher="sha256"),
        kvplug.Layout: paged().layout,
        kvplug.Rank: kvplug.Rank(),
    }
    later = msgspec.defstruct("Later", [("new", object, default)], bases=(kind,), kw_only=True, frozen=True)

    def namespace(part):
        identity, layout, rank = {**released, kind: part}.values()
        return Registration(identity=identity, chunk_tokens=4, groups={"kv": layout}, rank=rank).namespace("kv")

    fields = msgspec.structs.asdict(released[kind])
    assert namespace(released[kind]) == namespace(later(**fields)) != namespace(later(**fields, new=value))
