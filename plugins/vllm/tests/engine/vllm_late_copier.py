"""A copier whose layers come late, with NaN in their blocks until then. `Offline.call` runs these."""

import threading
import time
from unittest import mock

import torch

from kvplug.client.copiers.native import CpuCopier

delivered = []


class Progress:
    def __init__(self):
        self.reached, self.asked, self.has_ended, self.changed = 0, -1, False, threading.Condition()

    def set(self, **fields):
        with self.changed:
            vars(self).update(fields)
            self.changed.notify_all()

    def end(self):
        self.set(has_ended=True)

    def wait(self, layer, seconds):
        self.set(asked=layer)
        with self.changed:
            return self.changed.wait_for(lambda: self.reached > layer or self.has_ended, seconds)


def deliver_late(llm, *, seconds=None, fails_at=None, junk=torch.nan):
    """Each layer comes when the engine waits for it, or else all are spread over `seconds`.

    Where the model is to read the junk, give a number. NaN would spread to other blocks, and spoil their next owners:
    vLLM's attention multiplies a block's unused slots by zero.
    """
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    layers, execute = list(get_kv_transfer_group()._tensors.values()), CpuCopier.execute

    @torch.inference_mode()
    def late(copier, copy, plan, memory, chunks):
        if copy.to_host or not (copy.progress or seconds):
            return execute(copier, copy, plan, memory, chunks)
        began, progress = time.perf_counter(), copy.progress or Progress()
        plan.run_on_cpu(1, copier._instruction_set)
        if seconds is None:
            kept = [layer[copy.blocks] for layer in layers]
            for layer in layers:
                layer[copy.blocks] = junk
        for index, layer in enumerate(layers):
            if seconds is None:
                with progress.changed:
                    progress.changed.wait_for(lambda: progress.asked >= index, 2)  # noqa: B023
                if index == fails_at:
                    raise OSError("a fault of the test's")
                layer[copy.blocks] = kept[index]
                delivered.append(index)
            else:
                time.sleep(max(began + seconds * (index + 1) / len(layers) - time.perf_counter(), 0))
            progress.set(reached=index + 1)

    delivered.clear()
    mock.patch.object(CpuCopier, "layer_progress", side_effect=lambda _: Progress()).start()
    mock.patch.object(CpuCopier, "execute", late).start()


def layers_delivered(llm):
    return delivered
