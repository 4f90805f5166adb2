"""The connector and both direct tiers, with the KV on the device."""

import sys
import threading
from types import ModuleType

import pytest
import torch
from gpu_helpers import engine, noise

import kvplug
from kvplug.connector import Report, Scheduler, Worker
from kvplug.testing import MARKER, MockGroup, MockRequest, wait_until
from kvplug_storage_gds import tier

REQUEST = MockRequest(range(32))
CPU = {"type": "cpu", "size": "4MiB"}


@pytest.fixture
def cufile(gpu, monkeypatch):
    if gpu.is_real:
        return None
    from simulated_cufile import CuFile

    bindings = ModuleType("cuda.bindings")
    bindings.cufile = CuFile()
    monkeypatch.setitem(sys.modules, "cuda", ModuleType("cuda"))
    monkeypatch.setitem(sys.modules, "cuda.bindings", bindings)
    monkeypatch.setattr(tier, "find_spec", bool)
    monkeypatch.setattr(tier, "try_cufile", lambda *_, **__: None)
    return bindings.cufile


@pytest.fixture
def gds(tmp_path, cufile):
    return {"type": "gds", "path": str(tmp_path), "size": "64MiB"}


def settled(cache):
    """Until the tier has chosen its way."""
    direct = getattr(cache._runtime.service._path, "tier", None)
    if direct:
        wait_until(direct.is_ready, 60)
    return cache


@pytest.fixture(params=["cpu", "gds", "cpu then gds", "gds with plain files"])
def cache(request, open_cache, gds):
    tiers = {
        "cpu": [CPU],
        "gds": [gds],
        "cpu then gds": [CPU, gds],
        "gds with plain files": [{**gds, "cufile": "never"}],
    }
    return open_cache(tiers=tiers[request.param])


def leave_the_pool(cache):
    cache.flush()
    if len(cache.status().tiers) > 1:
        cache.clear(tier="cpu")


def test_groups_and_ranks(gpu, cache):
    groups = [MockGroup(), MockGroup("window", window=10, block_size=2), MockGroup("state", recurrent=True)]
    mock = engine(gpu, cache, groups=groups, tp_size=2)
    settled(cache)
    assert mock.save(REQUEST) == 32
    leave_the_pool(cache)
    assert (mock.load(REQUEST), mock.load(REQUEST, start=12), mock.load(MockRequest([1] * 8))) == (32, 20, 0)


def test_the_connector_beside_a_busy_engine(gpu, cache):
    def run(job):
        step = scheduler.step()
        worker.start_loads(step), worker.start_saves(step), worker.wait()
        assert [(item.job, item.complete) for item in scheduler.update(Report.of(worker.poll()))] == [(job, True)]

    tensor, computed, zeroed = (noise(gpu, 16, 8192, seed=seed) for seed in range(3))
    model = cache.register("busy", revision="", kv=kvplug.PagedKV(tensor, 4))
    scheduler, worker, keys = Scheduler(model), Worker(model), model.keys(range(17))
    settled(cache)
    scheduler.begin(1, keys, 17)
    gpu.late_copy(tensor, computed)
    run(scheduler.save(1, [3, 1, 0, 2], 16))
    leave_the_pool(cache)
    scheduler.begin(2, keys, 17)
    gpu.late_copy(tensor, zeroed)
    run(scheduler.claim(2, [8, 9, 11, 10], wait_until(lambda: scheduler.match(2, 0))))
    expected = gpu.read(zeroed)
    expected[[8, 9, 11, 10]] = gpu.read(computed)[[3, 1, 0, 2]]
    assert torch.equal(gpu.read(tensor), expected)
    scheduler.close()


def test_nothing_of_a_damaged_chunk_reaches_the_engines_blocks(gpu, open_cache, gds, tmp_path):
    mock = engine(gpu, cache := open_cache(tiers=[gds], faults=True))
    settled(cache)
    mock.save(REQUEST)
    (file,) = tmp_path.rglob(f"{bytes(mock.models[0].chunk_keys(mock.keys(REQUEST))[2]).hex()}.kv")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with mock.models[0].lookup(mock.keys(REQUEST)) as hit:
        assert mock.models[0].retrieve(hit, range(8)).result().tokens == 16
    assert (gpu.read(mock.memory[kvplug.Rank()]["kv"])[:, 4:6].contiguous().view(torch.uint8) == MARKER).all()
    assert (cache.status().tiers[1].details["damaged_chunks"], mock.save(REQUEST), mock.load(REQUEST)) == (1, 32, 32)


def test_chunks_that_the_disk_tier_compressed_are_read(gpu, open_cache, gds):
    tensor = torch.ones(4, 8192, dtype=torch.bfloat16).to(gpu.device)
    for kind in "disk", "gds":
        cache = open_cache(tiers=[CPU, {**gds, "type": kind}])
        model = cache.register("ones", revision="", kv=kvplug.PagedKV(tensor, 4))
        if kind == "disk":
            model.store(model.keys(range(8)), [0, 1]), cache.flush(), tensor.zero_()
    settled(cache)
    with model.lookup(model.keys(range(8))) as hit:
        model.retrieve(hit, [3, 2]).result()
    assert gpu.read(tensor).mean(1).tolist() == [0, 0, 1, 1]


@pytest.mark.simulated
def test_the_bytes_take_the_direct_path_and_leave_nothing_behind(gpu, gds, cufile):
    before = gpu.count("allocations")
    with kvplug.Cache({"tiers": [gds], "chunk_tokens": 8}) as cache:
        mock = engine(gpu, cache)
        settled(cache)
        checksums = gpu.count("launch_checksum_kernel")
        assert mock.save(REQUEST) == mock.load(REQUEST) == 32
        assert (cufile.moved, gpu.count("launch_checksum_kernel") - checksums) == (8, 8)
        assert (cache.status().tiers[1].way, cache.status().tiers[0].used_bytes) == ("the direct path", 0)
    assert (cufile.buffers, cufile.handles, gpu.count("allocations"), cache.faults) == ({}, set(), before, {})


@pytest.mark.simulated
def test_reads_overlap(gpu, open_cache, gds, cufile):
    mock = engine(gpu, cache := open_cache(tiers=[gds]))
    settled(cache)
    mock.save(REQUEST)
    cufile.before_moving = threading.Barrier(4, timeout=4).wait
    assert mock.load(REQUEST) == 32


@pytest.mark.simulated
@pytest.mark.parametrize("fault", ["hangs", "fails", "no memory"])
def test_when_the_direct_path_breaks_plain_files_serve(gpu, open_cache, gds, cufile, fault):
    engine(gpu, open_cache(tiers=[{**gds, "cufile": "never"}])).save(REQUEST)
    mock = engine(gpu, cache := open_cache(tiers=[gds], faults=True, backing={"call_seconds": 0.3}))
    settled(cache)
    resume = threading.Event()
    if fault == "no memory":
        gpu.fail("cudaMalloc", 2)
        assert mock.load(REQUEST) == 32
    else:
        cufile.before_moving = resume.wait if fault == "hangs" else lambda: int("1 is not a valid OpError")
        assert mock.load(REQUEST) < 32
    assert cache.status().tiers[1].way.startswith("plain file I/O, since ")
    resume.set()
    wait_until(lambda: not cufile.handles and mock.save(REQUEST) == mock.load(REQUEST) == 32)
    assert (mock.memory[kvplug.Rank()]["kv"].view(torch.uint8) == MARKER).all(), "a late read landed"


@pytest.mark.simulated
def test_require_direct_takes_no_other_way(gpu, open_cache, gds, cufile):
    mock = engine(gpu, cache := open_cache(tiers=[{**gds, "require_direct": True}], faults=True))
    assert mock.save(REQUEST) == 32
    gpu.fail("cudaMalloc", 2)
    wide = engine(gpu, cache, name="wide", groups=[MockGroup(block_shape=(2, 4, 4096))])
    assert (wide.save(REQUEST), cufile.moved) == (0, 4)
    gpu.fail("cudaMalloc", 0)
    cufile.get_parameter_bool = bool
    with pytest.raises(kvplug.ConfigError, match="compatibility mode is forced"):
        engine(gpu, open_cache(tiers=[{**gds, "require_direct": True}]))


@pytest.mark.real
def test_cufile_moves_device_memory(gpu, open_cache, gds):
    mock = engine(gpu, cache := open_cache(tiers=[gds], faults=True))
    if (way := settled(cache)._runtime.service._path.tier._tier.describe()).startswith("plain"):
        pytest.skip(f"GPUDIRECT STORAGE WAS NOT TESTED: the tier uses {way}")
    assert mock.save(REQUEST) == mock.load(REQUEST) == 32
    assert (cache.status().tiers[1].way, cache.faults) == (way, {})


@pytest.mark.real
def test_a_small_model_end_to_end(gpu, open_cache):
    from transformers import LlamaConfig, LlamaForCausalLM

    from kvplug_transformers import CachedGenerator

    torch.manual_seed(0)
    shape = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, initializer_range=0.1, **shape)).to(gpu.device).eval()
    prompt = torch.randint(1000, (1, 300)).to(gpu.device)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generator = CachedGenerator(model, cache := open_cache(chunk_tokens=128))
    cold = torch.stack(model.generate(prompt, **options).logits).log_softmax(-1)

    def distance(answer):
        return (torch.stack(answer.logits).log_softmax(-1) - cold).abs().max()

    for _ in range(2):
        assert distance(generator.generate(prompt, **options)) < 1e-3
        cache.flush()
    assert cache.status().counters.hit_tokens == 256
    torch.frombuffer(cache._runtime.service.service.pool_tier.memory(), dtype=torch.uint8).zero_()
    assert distance(generator.generate(prompt, **options)) > 0.1


@pytest.mark.real
def test_bench_measures_every_executor_and_step(gpu):
    from typer.testing import CliRunner

    from kvplug.cli import app

    arguments = ["bench", "--size", "32MiB", "--rounds", "1", "--shape", "deepseek-v3", "--device", str(gpu.device)]
    shown = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    for expected in "as set", "kernel", "GB/s beside it", "store, not pinned, behind", "unpinning", "of GPU memory":
        assert expected in shown
