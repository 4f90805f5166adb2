"""The `metrics` plugin: Prometheus metrics and a health check, over HTTP."""

from collections.abc import Callable, Sequence
from typing import Annotated

import msgspec

import kvplug


class Metrics:
    PLUGIN_API = 1

    class Options(msgspec.Struct, frozen=True):
        port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 9400
        host: str = "127.0.0.1"

    def __init__(self, options: Options) -> None:
        # Imported late: clients import this module too, and an engine may not have configured prometheus_client yet.
        from kvplug.builtin.metrics.figures import Figures
        from kvplug.builtin.metrics.port import Port

        self._status: Callable[[], kvplug.Status] | None = None
        self._figures = Figures(self._ask)
        self._port = Port(options.host, options.port, self._figures, self._ask)

    @kvplug.hookimpl
    def kvplug_events(self, events: Sequence[kvplug.Event]) -> None:
        for event in events:
            match event:
                case kvplug.LookedUp():
                    self._figures.looked_up(event)
                case kvplug.Transferred():
                    self._figures.transferred(event)
                case kvplug.Started():
                    self._status = event.status
                case kvplug.Stopping():
                    self.close()

    def close(self) -> None:
        self._status = None
        self._port.close()

    def _ask(self) -> kvplug.Status:
        if (status := self._status) is None:
            raise kvplug.UnavailableError("the cache is starting or stopping")
        return status()
