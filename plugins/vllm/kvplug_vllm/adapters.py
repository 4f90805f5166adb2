"""Names LoRA adapters by their files, on a thread of its own: the files may be large, or their storage may hang."""

import threading
import time
from concurrent.futures import Future, wait
from queue import SimpleQueue

import kvplug
from kvplug_vllm.facts import LoraAdapter

# How long the scheduler waits for a name, since a request without one loses a step. Checking a few local files takes
# far less.
_QUICK_SECONDS = 0.01
NAMING_SECONDS = 5.0
"""A request whose LoRA has no name after this long runs uncached."""


class LoraNames:
    """Names each LoRA by a fingerprint of its files.

    A LoRA whose files have changed gets no name while vLLM may still be using the old weights or their KV.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[kvplug.WeightFiles, str] | None] = {}
        self._by_name: dict[tuple[str, str], tuple[str | None, int]] = {}
        self._asked: SimpleQueue[tuple[LoraAdapter, int, Future[str]]] = SimpleQueue()
        self._is_quick = True
        self._reading: tuple[str, float] | None = None  # the path that is being read, and since when
        # An executor's thread would keep the process from exiting while a read hangs.
        self._thread = threading.Thread(target=self._work, name="kvplug adapters", daemon=True)

    def name(self, adapter: LoraAdapter, resets: int) -> "Future[str]":
        """Asks for a LoRA's name, and waits a moment for it unless the last name was slow to come.

        `resets` is how often vLLM has emptied its own prefix cache.
        """
        if self._thread.ident is None:
            self._thread.start()
        future: Future[str] = Future()
        if (reading := self._reading) and time.monotonic() > reading[1] + NAMING_SECONDS:
            future.set_exception(TimeoutError(f"{reading[0]} has not answered for over {NAMING_SECONDS} s"))
            return future
        self._asked.put((adapter, resets, future))
        if self._is_quick and wait([future], _QUICK_SECONDS).not_done:
            self._is_quick = False
        return future

    def _work(self) -> None:
        while True:
            adapter, resets, future = self._asked.get()
            self._reading = adapter.path, (began := time.monotonic())
            try:
                future.set_result(self._name(adapter, resets))
            except Exception as error:  # noqa: BLE001 (it goes to the request)
                future.set_exception(error)
            self._reading, self._is_quick = None, time.monotonic() - began < _QUICK_SECONDS / 10

    def _name(self, adapter: LoraAdapter, resets: int) -> str:
        place = adapter.name, adapter.path
        try:
            fingerprint = self._fingerprint(adapter)
        except kvplug.InputError:
            if adapter.id in self._by_id:
                self._by_name[place] = None, resets
            raise
        earlier, its_resets = self._by_name.get(place, (fingerprint, resets))
        is_mixed = earlier != fingerprint and its_resets == resets
        self._by_name[place] = None if is_mixed else fingerprint, resets
        if is_mixed:
            raise kvplug.InputError(
                f"vLLM's own cache has KV of LoRA {adapter.name!r} from other files; reset it, or use a new name"
            )
        return fingerprint

    def _fingerprint(self, adapter: LoraAdapter) -> str:
        """Raises if this id has had other files, since workers may keep or reload them without saying which."""
        files = kvplug.WeightFiles.find(adapter.path)
        known = self._by_id.get(adapter.id, ...)
        if known is not None and (known is ... or known[0] != files):
            fingerprint = files.fingerprint()
            known = self._by_id[adapter.id] = (files, fingerprint) if known is ... or known[1] == fingerprint else None
        if known is None:
            raise kvplug.InputError(f"LoRA {adapter.id} has had other files; load it under a new id and name")
        return known[1]
