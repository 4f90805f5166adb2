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
        """`begin` starts the operation. It is given the request's end, which plugins may have lowered."""
        super().__init__(model, keys, start, end)
        self._begin = begin
        self._future: SafeFuture[T] | None = None
        self._closed: ClosedError | None = None

    def pass_through(self, hook: pluggy.HookCaller, faults: Faults) -> SafeFuture[T] | None:
        """Runs the hook, and returns the operation's future. None if a plugin or a fault kept it from starting."""
        with faults.contained(hook.name):
            answer = hook(request=self)
            if self._future is None and self._closed is None:
                raise PluginError(f"a plugin returned {answer!r}, which kept the request from running; use `veto`")
        if self._closed:
            raise self._closed
        # The hook's own result is ignored: a wrapper that fails after the core ran must not orphan a hold or a copy.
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
    """Returns the hook if a plugin implements it. Otherwise returns None, and requests bypass pluggy."""
    return hook if len(hook.get_hookimpls()) > 1 else None
