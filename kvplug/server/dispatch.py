"""Turns each message into exactly one reply. No sockets."""

import dataclasses
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import msgspec

from kvplug.core import calls
from kvplug.core.errors import ClosedError, KVPlugError, ProtocolError, UnavailableError
from kvplug.core.service import Service
from kvplug.core.status import Status
from kvplug.server import protocol
from kvplug.server.offloads import Offloads


@dataclasses.dataclass
class _Client:
    send: Callable[[bytes], None]
    models: dict[int, tuple[str, str]] = dataclasses.field(default_factory=dict)
    """Names and instances, by owner."""
    pending: "dict[int, Future[Any]]" = dataclasses.field(default_factory=dict)


class Dispatcher:
    """Used from the server's one thread. `later` hands that thread a function from any other.

    A client's replies go the way that it gave when it joined. `send` answers anyone else, by the route of the message.
    """

    def __init__(
        self,
        service: Service,
        send: Callable[[Sequence[bytes], bytes], None],
        later: Callable[[Callable[[], None]], None],
        predecessor_drains: Callable[[], bool],
    ) -> None:
        self.epoch = _random_id()
        self.clients: dict[int, _Client] = {}
        self.draining = False
        self.offloads = Offloads(self.push)
        self._service, self._send, self._later = service, send, later
        self._predecessor_drains = predecessor_drains
        self._faults = service.pool.faults

    def join(self, send: Callable[[bytes], None]) -> int:
        client = _random_id()
        self.clients[client] = _Client(send)
        return client

    def leave(self, number: int) -> None:
        client = self.clients.pop(number)
        for future in list(client.pending.values()):
            future.cancel()
        for owner in client.models:
            self._service.unregister(owner)
        self._service.forget_worker(number)
        self.offloads.client_left(number)

    def status(self) -> Status:
        return msgspec.structs.replace(self._service.status(), clients=len(self.clients))

    def push(self, client: int, message: object) -> None:
        self.clients[client].send(protocol.reply(self.epoch, 0, message))

    def handle(self, frames: Sequence[bytes]) -> None:
        sender, *body = frames
        # A REQ socket puts an empty frame first, and expects it back.
        route = [sender, body.pop(0)] if len(body) > 1 and not body[0] else [sender]
        try:
            if len(body) != 1:
                raise ProtocolError(f"a message has one frame, not {len(body)}")
            request = protocol.decode_message(body[0], protocol.Request)
        except ProtocolError as error:
            self._faults.record("decoding a message", error)
            header = protocol.Header(0, 0, 0, 0)
            with suppress(ProtocolError):
                header = protocol.decode(body[0], protocol.Header)
            self._answer(header, route, partial(_raise, error))
        else:
            self._answer(request, route, lambda: self._run(request))

    def _answer(self, request: protocol.Header, route: list[bytes], work: Callable[[], object]) -> None:
        client = self.clients.get(request.client)
        reply = None
        with self._faults.contained("answering a request"):
            try:
                result = work()
                if isinstance(result, Future):
                    return self._answer_later(request, route, result)
                reply = protocol.reply(self.epoch, request.id, result)
            except KVPlugError as error:
                reply = protocol.reply(self.epoch, request.id, error=error)
        reply = reply or protocol.reply(
            self.epoch, request.id, error=UnavailableError("it failed; see the server's log")
        )
        if client:
            client.send(reply)
        else:
            self._send(route, reply)

    def _answer_later(self, request: protocol.Header, route: list[bytes], future: "Future[Any]") -> None:
        pending = self.clients[request.client].pending
        pending[request.id] = future

        def outcome() -> object:
            pending.pop(request.id, None)
            return _raise(ClosedError("the request was cancelled")) if future.cancelled() else future.result()

        future.add_done_callback(lambda _: self._later(lambda: self._answer(request, route, outcome)))

    def _run(self, request: protocol.Request) -> object:
        client, call = self.clients.get(request.client), request.call
        if request.epoch != self.epoch or client is None:
            raise UnavailableError("the message is for another epoch of the server, or its client has no link")
        if (
            isinstance(call, calls.OwnerCall)
            and not isinstance(call, calls.Register)
            and call.owner not in client.models
        ):
            raise ClosedError("the model is not registered with the server")
        match call:
            case calls.Reserve() | calls.BeginWrite() | calls.Lookup() | calls.GetStatus() if self.draining:
                raise UnavailableError("the server is shutting down")
            case calls.Clear() if self._service.lower and self._predecessor_drains():
                raise UnavailableError("the previous server is still finishing its writes; try again in a few seconds")
            case calls.Register():
                call.on(self._service)
                client.models[call.owner] = (call.registration.identity.name, call.registration.instance)
            case calls.Unregister():
                del client.models[call.owner]
                call.on(self._service)
            case calls.GetStatus():
                return self.status()
            case calls.ReportPinning():
                return self._service.report_pinning(call.worker, request.client)
            case protocol.Ping():
                pass
            case protocol.Cancel():
                if future := client.pending.get(call.request):
                    future.cancel()
            case protocol.Offload():
                return self._offload(call)
            case protocol.OffloadDone():
                self.offloads.answered(call.job, request.client, call.ranks)
            case _:
                return call.on(self._service)
        return None

    def _offload(self, call: protocol.Offload) -> "Future[protocol.Offloaded]":
        def owners() -> dict[int, int]:
            """With their clients."""
            models = ((number, *model) for number, client in self.clients.items() for model in client.models.items())
            return {owner: number for number, owner, engine in models if engine == (call.model, call.instance)}

        def cached_tokens() -> int:
            return next((self._service.pooled_tokens(owner, call.digests) for owner in owners()), 0)

        return self.offloads.begin(call, set(owners().values()), cached_tokens)


def _random_id() -> int:
    return secrets.randbits(62) + 1


def _raise(error: Exception) -> NoReturn:
    raise error
