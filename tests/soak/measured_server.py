"""`kvplug serve`, with a thread that measures the process when the soak asks."""

import faulthandler
import os
import runpy
import signal
import sys
import threading
from multiprocessing.connection import Connection
from unittest import mock

import memory

import kvplug
import kvplug_storage_disk
from kvplug.builtin.reuse import history
from kvplug.core.backing import backlog, touches


def shrink_tables(pool_chunks):
    """These tables' limits suit a real pool. Beside a tiny one they would fill for hours, which looks like a leak."""
    mock.patch.object(history, "_MIN_REMEMBERED", 4 * pool_chunks).start()
    mock.patch.object(backlog, "_MAX_DROPPED_ROWS", pool_chunks // 8).start()
    if pool_chunks < touches._MAX_KEYS_AT_ONCE:
        # Or every step of even the longest prompt would touch all of it, in every tier.
        mock.patch.object(touches, "_MAX_KEYS_AT_ONCE", pool_chunks // 16).start()


def answer(pipe):
    try:
        while True:
            pipe.recv()
            pipe.send(memory.measure_this_process())
    except EOFError:  # the soak has died
        os._exit(1)


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    print("The server runs", kvplug.__file__, "and", kvplug_storage_disk.__file__, flush=True)
    threading.Thread(target=answer, args=[Connection(int(sys.argv.pop(1)))], daemon=True).start()
    shrink_tables(int(sys.argv.pop(1)))
    runpy.run_module("kvplug.cli", run_name="__main__")
