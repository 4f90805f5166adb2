"""Makes a server's sockets and record again if they are removed while it runs."""

import logging
import time

from kvplug.core.errors import ConfigError
from kvplug.core.faults import Faults
from kvplug.server.address import Address
from kvplug.server.listening import Listening
from kvplug.server.loop import Loop
from kvplug.server.probes import Probes
from kvplug.server.running import Record

log = logging.getLogger("kvplug")

_CHECK_SECONDS = 1.0


class FileWatcher:
    """Checks the files once a second, on the loop's thread.

    It owns the probes, since their socket is one of the files.
    """

    def __init__(self, address: Address, listening: Listening, record: Record, loop: Loop, faults: Faults) -> None:
        self._address, self._listening, self._record = address, listening, record
        self._loop, self._faults = loop, faults
        self._probes = self._start_probes()
        self._checked_at, self._obstacle = time.monotonic(), ""

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._checked_at + _CHECK_SECONDS

    def restore(self) -> None:
        self._checked_at = time.monotonic()
        self._record.restore()
        if not self._listening.is_reachable:
            with self._faults.contained("taking the address again"):
                self._take_the_address_again()

    def close(self) -> None:
        self._probes.close()

    def _take_the_address_again(self) -> None:
        try:
            self._listening.take_again()
        except ConfigError as error:
            if str(error) != self._obstacle:
                self._obstacle = str(error)
                log.error("this server's files were removed, and no new client can reach it: %s", error)
            return
        self._loop.accept_from(self._listening.clients)
        old, self._probes, self._obstacle = self._probes, self._start_probes(), ""
        old.close()
        log.warning("this server's files were removed, and it has made them again at %s", self._address)

    def _start_probes(self) -> Probes:
        loop = self._loop
        return Probes(self._address, self._listening.probes, loop.status, self._faults, loop.dispatcher.refusals)
