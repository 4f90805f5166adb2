"""The service in the caller's own process."""

from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from kvplug.assembly import create_service, direct_choice
from kvplug.client.direct import DirectAccess
from kvplug.client.links.base import Backend, Link
from kvplug.client.links.pinning import PinningReporter
from kvplug.client.links.route import Route
from kvplug.config import Config
from kvplug.core.calls import Call
from kvplug.core.errors import KVPlugError
from kvplug.core.events import Started
from kvplug.core.faults import Faults
from kvplug.core.namespace import Registration
from kvplug.plugins import Plugins


class Embedded(Backend, Link):
    def __init__(self, config: Config, plugins: Plugins, faults: Faults, cleanup: ExitStack) -> None:
        self.config = config
        self.service = create_service(config, plugins, faults, cleanup, drain_seconds=config.drain_seconds)
        self.service.pool.events.emit(Started(self.service.status))
        choice = direct_choice(config, plugins)
        direct = DirectAccess(choice, config.backing, plugins, faults) if choice else None
        self.has_direct_tier = bool(direct)
        # This pool is unpinned only when the cache closes.
        pinning = PinningReporter(self, config.copy, is_serving=lambda: False)
        self._route = Route(self, self.service.pool.index.tier.mover(), direct, pinning)
        cleanup.callback(self._route.close)

    def submit(self, call: Call) -> "Future[Any]":
        future: Future[Any] = Future()
        try:
            answer = call.on(self.service)
        except KVPlugError as error:
            future.set_exception(error)
            return future
        if isinstance(answer, Future):
            return answer
        future.set_result(answer)
        return future

    def call(self, call: Call) -> Any:
        answer = call.on(self.service)
        return answer.result() if isinstance(answer, Future) else answer

    def send(self, call: Call) -> None:
        call.on(self.service)

    def link(self) -> Link:
        return self

    def copying(self) -> AbstractContextManager[Route]:
        return nullcontext(self._route)

    def register(self, owner: int, registration: Registration) -> None:
        self.service.register(owner, registration)

    def unregister(self, owner: int) -> None:
        self.service.unregister(owner)

    def prepare(self, device: str) -> None:
        self._route.prepare(device)
