"""Keeps the prefixes that requests ask to have retained, with `retain_seconds` or with vLLM's `kv_hints`."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

import kvplug
from kvplug.connector import Job, Scheduler
from kvplug_vllm.facts import Hint

log = logging.getLogger("kvplug")

# These names and limits are those of vLLM's own offloading.
_RETAIN, _RELEASE = "cpu.retain", "cpu.release"
_DEFAULT_SECONDS, _MAX_SECONDS = 300, 3600


class _Payload(msgspec.Struct):
    lease_id: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    ttl_s: Annotated[float, msgspec.Meta(gt=0)] | None = None


@dataclass
class _PendingRetention:
    """What one request wants retained, once it has ended and its saves have finished."""

    message: str
    tenant: str
    seconds_by_name: dict[str, float] = field(default_factory=dict)
    keys: kvplug.Keys | None = None
    open_jobs: set[int] = field(default_factory=set)


class Retainer:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._of_running: dict[str, _PendingRetention] = {}
        self._of_finished: list[_PendingRetention] = []
        self._ignored = 0

    def arrive(self, request_id: str, salt: str | None, hints: Sequence[Hint]) -> None:
        """Applies a new request's hints.

        Releases take effect now, and retentions once the request has ended. A retention belongs to its tenant, so no
        other tenant can release it.
        """
        pending = _PendingRetention(hints[0].message, "" if salt is None else kvplug.tenant_label(salt))
        for hint in hints:
            if hint.action not in (_RETAIN, _RELEASE):
                continue
            try:
                payload = msgspec.convert(hint.payload, _Payload)
            except msgspec.ValidationError as error:
                self._ignored += 1
                if self._ignored.bit_count() == 1:
                    log.warning("a %s hint is ignored (%d so far): %s", hint.action, self._ignored, error)
                continue
            if hint.action == _RELEASE:
                self._release(pending, payload.lease_id)
            else:
                seconds = min(payload.ttl_s or _DEFAULT_SECONDS, _MAX_SECONDS)
                pending.seconds_by_name[payload.lease_id] = max(
                    seconds, pending.seconds_by_name.get(payload.lease_id, 0)
                )
        if pending.seconds_by_name:
            self._of_running[request_id] = pending

    def ask(self, request_id: str, keys: kvplug.Keys, seconds: float) -> None:
        """Applies `retain_seconds`.

        The retention is named after the prompt, so the same prompt sent again renews it, or with 0 seconds ends it.
        """
        if not keys.digests:
            return
        name = f"prompt {keys.digests[-1].hex()}"
        pending = self._of_running.get(request_id) or _PendingRetention("", keys.tenant)
        if seconds:
            pending.seconds_by_name[name], self._of_running[request_id] = seconds, pending
        else:
            self._release(_PendingRetention(f"request {request_id}", keys.tenant), name)

    def finish(self, request_id: str, keys: kvplug.Keys | None, open_jobs: Iterable[Job]) -> None:
        if (pending := self._of_running.pop(request_id, None)) and keys:
            pending.keys, pending.open_jobs = keys, {job.id for job in open_jobs}
            self._of_finished.append(pending)
            self.jobs_finished(())

    def jobs_finished(self, jobs: Iterable[int]) -> None:
        if not self._of_finished:
            return
        finished = set(jobs)
        for pending in self._of_finished:
            pending.open_jobs -= finished
            if pending.keys and not pending.open_jobs:
                for name, seconds in pending.seconds_by_name.items():
                    self._scheduler.retain(pending.keys, name, seconds)
        self._of_finished = [pending for pending in self._of_finished if pending.open_jobs]

    def _release(self, releasing: _PendingRetention, name: str) -> None:
        releasing.seconds_by_name.pop(name, None)
        for pending in (*self._of_running.values(), *self._of_finished):
            # Each sample of one request brings the same hints, and must not undo the other samples' retentions.
            if pending.tenant == releasing.tenant and pending.message != releasing.message:
                pending.seconds_by_name.pop(name, None)
        self._scheduler.stop_retaining(releasing.tenant, name)
