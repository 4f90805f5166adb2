"""What the rest of the client sees of an embedded service, and of a server through all its restarts."""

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
    """With what a server decides filled in."""
    id: str
    """Equal in all the clients of one service, and different after its restart. See `complete_server_ids`."""
    address: str | None = None
    """Of the server, a private one included. None for an embedded service."""
    hits_are_all_pooled: bool
    """False if a hit may lie in a tier that workers read themselves."""

    @abstractmethod
    def connection(self) -> Connection:
        """Raises UnavailableError, at once, while the server is away."""

    @abstractmethod
    def data_path(self) -> AbstractContextManager[DataPath]:
        """For one transfer. The pool stays mapped, and its leases stay valid, until the block ends."""

    @abstractmethod
    def register(self, owner: int, registration: Registration) -> None:
        """The registration lasts through restarts of the server."""

    @abstractmethod
    def unregister(self, owner: int) -> None: ...

    @abstractmethod
    def prepare(self, device: str) -> None:
        """As `DataPath.prepare`, now and after every restart of the server."""

    def with_status(self, use: Callable[[Status], None]) -> None:
        """For a check at start-up. If there is no server yet, another thread calls `use` once there is."""
        use(self.connection().call(calls.GetStatus()))

    def flush_events(self) -> None:  # noqa: B027
        """Waits until this process's observers have had the events so far."""
