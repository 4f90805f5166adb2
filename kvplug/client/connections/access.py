"""The interface through which a client reaches its service, whether that is embedded or in a server."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from kvplug.client.connections.base import Connection
from kvplug.client.paths import DataPath
from kvplug.config import Config
from kvplug.core import calls
from kvplug.core.namespace import Registration
from kvplug.core.status import Status


class ServiceAccess(ABC):
    config: Config
    """The client's config, with the settings that a server decides filled in."""
    id: str
    """Equal in all the clients of one service, and different after its restart. See `complete_server_ids`."""
    address: str | None = None
    """The server's address, also for a private server. None for an embedded service."""
    hits_are_all_pooled: bool
    """False if a hit may lie in a tier that workers read themselves."""

    @abstractmethod
    def connection(self) -> Connection:
        """Returns the current connection. Raises UnavailableError at once while the server is unreachable."""

    @abstractmethod
    def data_path(self) -> AbstractContextManager[DataPath]:
        """Lends the data path to one transfer. The pool stays mapped, and leases stay valid, until the `with` ends."""

    @abstractmethod
    def register(self, owner: int, registration: Registration) -> None:
        """Registers a rank, now and after every restart of the server."""

    @abstractmethod
    def unregister(self, owner: int) -> None: ...

    @abstractmethod
    def prepare(self, device: str) -> None:
        """Calls `DataPath.prepare`, now and after every restart of the server."""

    def with_status(self, use: Callable[[Status], None]) -> None:
        """Calls `use` with the status, for a check at start-up.

        If there is no server yet, another thread makes the call once there is one.
        """
        use(self.connection().call(calls.GetStatus()))

    def flush_events(self) -> None:  # noqa: B027
        """Waits until this process's observers have had the events so far."""
