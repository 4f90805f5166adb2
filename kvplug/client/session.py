"""One registration's line to the service."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvplug.core.namespace import Registration
from kvplug.core.service import Chunks, Found, Lease, Service


class Session:
    """The service's calls for one model. Closing it ends every hold and lease that was taken through it."""

    def __init__(self, service: Service, registration: Registration) -> None:
        self.registration = registration
        self._service = service
        self._owner = service.register(registration)

    def lookup(self, digests: Sequence[bytes], start: int) -> Found:
        return self._service.lookup(self._owner, digests, start)

    def claim(self, hold: int) -> bool:
        return self._service.claim(self._owner, hold)

    def release(self, ticket: int) -> None:
        self._service.release(self._owner, ticket)

    def exists(self, digests: Sequence[bytes]) -> dict[str, list[bool]]:
        return self._service.exists(self._owner, digests)

    def read(self, digests: Sequence[bytes], wanted: Chunks) -> Lease:
        return self._service.read(self._owner, digests, wanted)

    def reserve(self, digests: Sequence[bytes], offered: Chunks) -> Lease:
        return self._service.reserve(self._owner, digests, offered)

    def commit(self, digests: Sequence[bytes], ticket: int) -> dict[str, list[bool]]:
        return self._service.commit(self._owner, digests, ticket)

    def close(self) -> None:
        self._service.unregister(self._owner)


@dataclass(frozen=True)
class Ticket:
    session: Session
    number: int

    def claim(self) -> bool:
        return self.session.claim(self.number)

    def release(self) -> None:
        self.session.release(self.number)
