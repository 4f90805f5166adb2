"""The handlers of registering, flushing, the status and workers' reports."""

from typing import TYPE_CHECKING

from kvplug.core import calls
from kvplug.core.errors import ConfigError, InputError
from kvplug.core.events import Changes
from kvplug.core.observe.differences import models_status
from kvplug.core.sizes import format_size
from kvplug.core.state import State
from kvplug.core.status import Status, WorkerStatus
from kvplug.core.steps import Steps

if TYPE_CHECKING:
    from kvplug.core.backing.tiers import BackingTiers


def register(state: State, call: calls.Register) -> None:
    registered, index = state.registry.add(call.owner, call.registration), state.pool.index
    if (size := registered.deployment.chunk_size) > index.tier.capacity:
        state.registry.remove(call.owner, remember=False)
        raise ConfigError(
            f"one chunk of model {call.registration.identity.name!r} takes {format_size(size)}, but tier "
            f"{index.name!r} holds {format_size(index.tier.capacity)}: raise its size, or lower chunk_tokens"
        )


def unregister(state: State, call: calls.Unregister) -> Steps[None]:
    state.registry.remove(call.owner, remember=True)
    state.recorder.forget_owner(call.owner)
    return state.pool.release_all(call.owner)


def flush(state: State, call: calls.Flush) -> Steps[None]:
    if state.backing:
        yield (flushed := state.backing.flush())
        flushed.result()


def status(state: State, call: calls.GetStatus) -> Steps[Status]:
    models = yield from models_status(state.registry)
    yield from state.pool.catch_up()
    pool, workers = state.pool, state.recorder.workers
    return Status(
        tiers=[workers.with_pinned_bytes(pool.index.status()), *(state.backing.status() if state.backing else ())],
        models=models,
        holds=pool.tickets.holds,
        leases=pool.tickets.leases,
        counters=state.recorder.counters(pool.tickets.expired_holds),
        faults=pool.faults.counts(),
        workers=workers.status(),
        loads=state.recorder.loads.by_model(),
    )


def take_changes(state: State, call: calls.TakeChanges) -> Changes:
    shards = state.registry.get(call.owner).shards.values()
    return state.recorder.journal.take(call.owner, [shard.namespace for shard in shards])


def leave_notes(state: State, call: calls.LeaveNotes) -> None:
    namespaces = tuple(shard.namespace for shard in state.registry.get(call.owner).shards.values())
    notes = [note for note in call.notes if note.key.startswith(namespaces)]
    pooled = [note.key for note in notes if state.pool.index.location_of(note.key)]
    state.recorder.journal.add_notes(call.owner, notes, pooled)


def report_pinning(state: State, call: calls.ReportPinning) -> list[WorkerStatus]:
    state.recorder.workers.report(call.client, call.worker)
    return state.recorder.workers.status()


def forget_worker(state: State, call: calls.ForgetWorker) -> None:
    state.recorder.workers.forget(call.client)


def begin_worker_write(state: State, call: calls.BeginWorkerWrite) -> calls.WorkerWrite:
    state.registry.get(call.owner)
    return _backing(state).worker_tier().begin_write(call.owner, call.keys, call.context)


def report_worker_io(state: State, call: calls.ReportWorkerIO) -> Steps[None]:
    yield (recorded := _backing(state).record_worker_io(call.report))
    recorded.result()


def _backing(state: State) -> "BackingTiers":
    if state.backing is None:
        raise InputError("there is no backing tier")
    return state.backing
