"""Turns clients' messages into operations of the service, and their results into replies."""

import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import msgspec

from kvplug.core import calls
from kvplug.core.errors import ClosedError, KVPlugError, ProtocolError, UnavailableError
from kvplug.core.service import Operation, Service
from kvplug.core.status import Status
from kvplug.server import protocol
from kvplug.server.offloads import Offloads
from kvplug.server.stream import Stream
from kvplug.server.visitors import EngineLog, Refusals

_REFUSED_WHILE_DRAINING = (calls.Reserve, calls.ReservePassage, calls.BeginWorkerWrite, calls.Lookup, calls.GetStatus)
_LEFT_WITHOUT_A_CALL = (
    "it left after the greeting, without a call. It may be of the first release, whose protocol version 1 works with "
    f"no later one (this server speaks {protocol.PROTOCOL_VERSION}), or be unable to map the pool. "
    "Its own log says which"
)


class Client:
    """One connected process. It is the `Caller` of its operations."""

    takes_early_answers = True

    def __init__(self, number: int, stream: Stream, dispatcher: "Dispatcher") -> None:
        self.number, self.stream, self._dispatcher = number, stream, dispatcher
        self.engines: dict[int, tuple[str, str]] = {}
        """Maps each of the client's owners to the model name and instance that it registered."""
        self.unanswered: dict[int, Operation] = {}
        self.owes_a_call = True
        """True until the client sends its first message. A client that can use the server does so at once."""

    def answer(self, operation: Operation, result: object) -> None:
        self.unanswered.pop(operation.number, None)
        self.reply(operation.number, self._dispatcher.with_clients(result) if type(result) is Status else result)
        if type(result) is calls.Found:  # an engine waits for a lookup's answer, and the handler has more to do
            self.stream.flush()

    def resume(self, operation: Operation) -> None:
        self._dispatcher.resume(operation)

    def reply(self, request: int, result: object) -> None:
        if request != protocol.NO_ID:
            self.stream.send(protocol.encode_reply(request, result))


class Dispatcher:
    """Runs the calls of all clients.

    Only the loop's thread may use it, except for `resume`. `wake` interrupts that thread's wait.
    """

    def __init__(self, service: Service, wake: Callable[[], None], predecessor_drains: Callable[[], bool]) -> None:
        self.clients: dict[int, Client] = {}
        self.paused: deque[Operation] = deque()
        """The operations that are ready for their next step."""
        self.draining = False
        self.has_had_a_cache = False
        """Whether a `Cache` has ever connected. Unlike a command such as `status`, it first pings without an id."""
        self.offloads, self.refusals, self._engine_log = Offloads(self._push), Refusals(), EngineLog()
        self._service, self._wake, self._predecessor_drains = service, wake, predecessor_drains
        self._numbers = itertools.count(1)

    def join(self, stream: Stream) -> Client:
        client = Client(next(self._numbers), stream, self)
        self.clients[client.number] = client
        return client

    def leave(self, client: Client) -> None:
        del self.clients[client.number]
        if client.owes_a_call:
            self.refusals.record(client.stream.process, _LEFT_WITHOUT_A_CALL)
        for operation in list(client.unanswered.values()):
            if not isinstance(operation.call, calls.Clear):  # a clear that stopped halfway would leave chunks behind
                operation.cancel()
        for owner in client.engines:
            self._engine_log.unregistered(owner)
            self._start(client, protocol.NO_ID, calls.Unregister(owner))
        self._start(client, protocol.NO_ID, calls.ForgetWorker(client.number))
        self.offloads.client_left(client.number)

    def handle(self, client: Client, message: bytearray) -> None:
        client.owes_a_call = False
        try:
            request = protocol.decode_message(message, protocol.WireRequest)
        except ProtocolError as error:
            self._service.faults.record("decoding a message", error)
            if isinstance(error, protocol.VersionError):
                self.refusals.record(client.stream.process, str(error))
            return client.stream.send(protocol.encode_reply(protocol.id_of(message), error))
        try:
            self._run(client, request.id, request.call)
        except KVPlugError as error:
            client.reply(request.id, error)

    def advance_one(self) -> None:
        """Runs one step of the operation that has waited longest."""
        if (operation := self.paused.popleft()).advance():
            self.paused.append(operation)

    def resume(self, operation: Operation) -> None:
        self.paused.append(operation)
        self._wake()

    def with_clients(self, status: Status) -> Status:
        return msgspec.structs.replace(status, clients=len(self.clients), refused_clients=self.refusals.count)

    def _run(self, client: Client, number: int, call: calls.Call) -> None:
        if self.draining and isinstance(call, _REFUSED_WHILE_DRAINING):
            raise UnavailableError("the server is shutting down")
        if not isinstance(call, calls.OwnerCall):
            return self._run_without_owner(client, number, call)
        if type(call) is calls.Register:
            return client.reply(number, self._register(client, call))
        if call.owner not in client.engines:
            raise ClosedError("the model is not registered with the server")
        if type(call) is calls.Unregister:
            del client.engines[call.owner]
            self._engine_log.unregistered(call.owner)
        self._start(client, number, call)

    def _start(self, client: Client, number: int, call: calls.Call) -> None:
        operation = client.unanswered[number] = Operation(self._service.state, call, client, number)
        if operation.advance():
            self.paused.append(operation)

    def _register(self, client: Client, call: calls.Register) -> object:
        # A client asks again if the answer was late.
        if call.owner not in client.engines:
            registration = call.registration
            try:
                self._service.call(call)
            except KVPlugError as error:
                self.refusals.record(client.stream.process, f"its model was refused: {error}")
                raise
            self._engine_log.registered(call.owner, registration, client.stream.process)
            # A registration with a purpose, such as tails, gets no instance, so it is never asked to offload.
            instance = "" if registration.purpose else registration.instance
            client.engines[call.owner] = (registration.identity.name, instance)
        return None

    def _run_without_owner(self, client: Client, number: int, call: calls.Call) -> None:
        match call:
            case calls.Clear() if self._service.state.backing and self._predecessor_drains():
                raise UnavailableError("the previous server is still finishing its writes; try again in a few seconds")
            case calls.ReportPinning() | calls.ForgetWorker():
                self._start(client, number, msgspec.structs.replace(call, client=client.number))
            case protocol.Ping():
                self.has_had_a_cache |= number == protocol.NO_ID
                client.reply(number, None)
            case protocol.Cancel():
                if operation := client.unanswered.get(call.request):
                    operation.cancel()
                client.reply(number, None)
            case protocol.Offload():
                self._offload(call).add_done_callback(partial(_reply_with_result, client, number))
            case protocol.OffloadDone():
                self.offloads.answered(call.job, client.number, call.ranks)
                client.reply(number, None)
            case _:
                self._start(client, number, call)

    def _push(self, client: int, push: protocol.OffloadPush) -> None:
        self.clients[client].stream.send(protocol.encode_reply(protocol.NO_ID, push))

    def _offload(self, call: protocol.Offload) -> "Future[protocol.Offloaded]":
        def clients_by_owner() -> dict[int, int]:
            known = ((number, *item) for number, client in self.clients.items() for item in client.engines.items())
            return {owner: number for number, owner, engine in known if engine == (call.model, call.instance)}

        def cached_tokens() -> int:
            counts = (self._service.call(calls.CountPooled(owner, call.digests)) for owner in clients_by_owner())
            return next(counts, 0)

        return self.offloads.begin(call, set(clients_by_owner().values()), cached_tokens)


def _reply_with_result(client: Client, number: int, future: "Future[protocol.Offloaded]") -> None:
    client.reply(number, future.result())
