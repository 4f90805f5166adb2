"""`kvplug serve`, with a thread that measures the process when the soak asks."""

import faulthandler
import os
import runpy
import signal
import sys
import threading
from multiprocessing.connection import Connection

import memory

import kvplug
import kvplug_storage_disk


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
    runpy.run_module("kvplug.cli", run_name="__main__")
