"""Passes a request through the plugins' hooks, the last of which is the core's own."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import pluggy

from kvplug.client.interrupts import SafeFuture
from kvplug.core.errors import ClosedError, PluginError
from kvplug.core.faults import Faults
from kvplug.core.keys import Keys
from kvplug.hookspecs import Request, hookimpl

T = TypeVar("T")


class HookedRequest(Request, Generic[T]):
    def __init__(self, model: str, keys: Keys, start: int, end: int, begin: Callable[[int], SafeFuture[T]]) -> None:
        """`begin` starts the operation, up to the end that the plugins leave."""
        super().__init__(model, keys, start, end)
        self._begin = begin
        self._future: SafeFuture[T] | None = None
        self._closed: ClosedError | None = None

    def pass_through(self, hook: pluggy.HookCaller, faults: Faults) -> SafeFuture[T] | None:
        """None if a plugin or a fault kept it from starting."""
        with faults.contained(hook.name):
            answer = hook(request=self)
            if self._future is None and self._closed is None:
                raise PluginError(f"a plugin returned {answer!r}, which kept the request from running; use `veto`")
        if self._closed:
            raise self._closed
        # Never the hook's own result: a wrapper that fails after the core ran must not orphan a hold or a copy.
        return self._future

    def run_core(self) -> "Future[T] | None":
        try:
            self._future = self._begin(self.end)
        except ClosedError as error:
            self._closed = error
        return self._future


class CoreHooks:
    @hookimpl(trylast=True)
    def kvplug_lookup(self, request: HookedRequest[Any]) -> object:
        return request.run_core()

    @hookimpl(trylast=True)
    def kvplug_store(self, request: HookedRequest[Any]) -> object:
        return request.run_core()

    @hookimpl(trylast=True)
    def kvplug_retrieve(self, request: HookedRequest[Any]) -> object:
        return request.run_core()


def if_wrapped(hook: pluggy.HookCaller) -> pluggy.HookCaller | None:
    """None if only the core implements it. Requests then go around pluggy."""
    return hook if len(hook.get_hookimpls()) > 1 else None
