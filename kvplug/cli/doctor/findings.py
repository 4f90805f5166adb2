"""The result of a check, and a safe way to run a check that may raise or hang."""

import threading
from collections.abc import Callable
from typing import Literal

import msgspec

from kvplug.core.errors import KVPlugError
from kvplug.core.keys import portable


class Finding(msgspec.Struct, frozen=True):
    check: str
    state: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""


class CheckError(KVPlugError):
    """A check raises this to give a more specific remedy than its default one."""

    def __init__(self, detail: str, remedy: str, state: Literal["warning", "failed"] = "failed") -> None:
        super().__init__(detail)
        self.remedy, self.state = remedy, state


def attempt(name: str, check: Callable[[], str], remedy: str, seconds: float = 120) -> Finding:
    """Runs `check` on a thread, with a deadline. `check` returns a description of what it found, or raises."""
    findings = []

    def run() -> None:
        try:
            findings.append(Finding(name, "ok", portable(check())))
        except CheckError as error:
            findings.append(Finding(name, error.state, portable(str(error)), error.remedy))
        except BaseException as error:  # noqa: BLE001 (plugins and drivers raise anything)
            kind = "" if isinstance(error, KVPlugError | OSError) else f"{type(error).__name__}: "
            findings.append(Finding(name, "failed", portable(f"{kind}{error}"), remedy))

    thread = threading.Thread(target=run, name=f"kvplug checking {name}", daemon=True)
    thread.start()
    thread.join(seconds)
    return findings[0] if findings else Finding(name, "failed", f"no answer within {seconds:g} s", remedy)
