"""Where a worker's bytes can go during one life of a service."""

from dataclasses import dataclass

from kvplug._native import with_cuda
from kvplug.client.direct import DirectAccess
from kvplug.client.links.base import Link
from kvplug.core.tiers import Mover, PinningContext


@dataclass(frozen=True)
class Route:
    link: Link
    mover: Mover
    direct: DirectAccess | None
    pinning: PinningContext

    def prepare(self, device: str) -> None:
        if self.direct:
            self.direct.prepare(self.link, device)
        if not (self.direct and self.direct.writes):
            self.mover.prepare(device)
            kind, _, index = device.partition(":")
            if kind == "cuda" and with_cuda:
                self.mover.pin(int(index), self.pinning)

    def close(self) -> None:
        if self.direct:
            self.direct.close()
        self.mover.close()
