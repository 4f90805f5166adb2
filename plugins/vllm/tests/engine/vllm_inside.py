"""Functions that `Offline.call` runs beside an engine that is in the same process."""

import itertools
import random
import time
from unittest import mock

from vllm_process import answer_of

from kvplug.client.copiers.native import CpuCopier

_ids = itertools.count()


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def undo_patches(llm):
    mock.patch.stopall()


def finish_copies(llm):
    """Gives how many blocks are still in use."""
    scheduler = scheduler_of(llm)
    while scheduler.has_requests():
        llm.llm_engine.step()
    pool = scheduler.kv_cache_manager.block_pool
    return pool.num_gpu_blocks - pool.get_num_free_blocks() - 1


def save_exactly_at_most(llm, tokens):
    from kvplug_vllm.scheduler import SchedulerHalf

    with_keys = SchedulerHalf._with_keys
    mock.patch.object(SchedulerHalf, "_with_keys", lambda *args: min(with_keys(*args), tokens)).start()


def remove_the_guard(llm):
    mock.patch("kvplug_vllm.segments.scheduler._keep_out_of_exact_caches").start()


def fail_loads(llm, share):
    execute, chance = CpuCopier.execute, random.Random(0)

    def failing(copier, copy, *args):
        if not copy.to_host and chance.random() < share:
            raise OSError("a fault of the test's")
        return execute(copier, copy, *args)

    mock.patch.object(CpuCopier, "execute", failing).start()


def run_together(llm, requests, abort_share=0.0, start_alone=False, salt=None):
    """`requests` are (tokens, kvplug's options, new tokens). Gives the answer and reply of each that ends."""
    from vllm import SamplingParams

    engine, chance, places, results = llm.llm_engine, random.Random(0), {}, {}
    waiting, doomed = list(enumerate(requests)), []
    deadline = time.monotonic() + 200
    while waiting or engine.has_unfinished_requests():
        assert time.monotonic() < deadline, "the engine hangs"
        while waiting and (not abort_share or chance.random() < 0.5):
            if start_alone and len(places) == 1 and not scheduler_of(llm).running:
                break
            place, (tokens, options, count) = waiting.pop(0)
            extra = {"kv_transfer_params": {"kvplug": options}}
            sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, extra_args=extra)
            places[name := f"together{next(_ids)}"] = place
            engine.add_request(name, {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {}), sampling)
            doomed += [name] * (chance.random() < abort_share)
        if doomed and chance.random() < 0.15:
            engine.abort_request([doomed.pop(0)])
        for output in engine.step():
            if output.finished:
                results[places[output.request_id]] = answer_of(output), (output.kv_transfer_params or {}).get("kvplug")
    return results


def count_preemptions(llm):
    scheduler = scheduler_of(llm)
    if not isinstance(scheduler._preempt_request, mock.Mock):
        mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request).start()
    return scheduler._preempt_request.call_count


def count_loads_by_layer(llm):
    """How many loads have gone by layer since the first call."""
    from kvplug_vllm.by_layer import LayerChooser

    if not hasattr(LayerChooser.take, "call_count"):
        mock.patch.object(LayerChooser, "take", autospec=True, side_effect=LayerChooser.take).start()
    return LayerChooser.take.call_count


def load_whole(llm):
    mock.patch("kvplug_vllm.by_layer.LayerChooser.choose", return_value=False).start()


def steps_overlap(llm):
    return scheduler_of(llm).defer_block_free
