"""The processes of one side: they are started, watched and ended together."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_LIBC = ctypes.CDLL(None)
# The last line of a traceback, after whatever prefix the logger gave it.
_EXCEPTION = re.compile(r"(?:^|[)\]] )([\w.]*(?:Error|Exception): .+)")
_ports_given: set[int] = set()


class SideError(Exception):
    """One side cannot go on. The others can."""


def free_port() -> int:
    """Never the same port twice, since an engine takes long to open the one it was given."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def accepts(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


class Processes:
    """Each command gets a session of its own, by which its children are found."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._started: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        with self._log_path(name).open("w") as log:
            self._started[name] = subprocess.Popen(
                command,
                env={**os.environ, **(env or {})},
                cwd=self._logs,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def stop(self) -> None:
        for process in self._started.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._started.clear()

    def log(self, name: str) -> str:
        return self._log_path(name).read_text(errors="replace")

    def last_exception(self) -> str | None:
        """From the logs. vLLM's front end only points at its engine core, so the core's lines come first."""
        lines = [line for name in self._started for line in self.log(name).splitlines()]
        from_core = [line for line in lines if "(EngineCore" in line and " ERROR " in line]
        for line in [*reversed(from_core), *reversed(lines)]:
            if found := _EXCEPTION.search(line):
                return found[1]
        return None

    def wait_until(self, condition: Callable[[], object], what: str, seconds: float = 60) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if not self._started:
                raise SideError("it was stopped")
            for name, process in list(self._started.items()):
                if process.poll() is not None:
                    raise SideError(f"its {name} exited with status {process.returncode}")
            if time.monotonic() > deadline:
                raise SideError(f"waited {seconds:.0f} s in vain until {what}")
            time.sleep(0.1)

    def wait_until_idle(self) -> None:
        """So that work left over from one request does not slow the next. A side that never rests gets 3 s."""
        for _ in range(60):
            before = self.cpu_seconds()
            time.sleep(0.05)
            if self.cpu_seconds() - before < 0.005:
                return

    def cpu_seconds(self) -> float:
        """From each process's own clock, since /proc counts in steps of 10 ms."""
        total, clock = 0.0, ctypes.c_int()
        for pid in self._pids():
            if _LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
                with suppress(OSError):
                    total += time.clock_gettime(clock.value)
        return total

    def bytes_read_from_disk(self) -> int:
        """What the page cache served is not counted."""
        total = 0
        for pid in self._pids():
            with suppress(OSError):
                total += int(Path(f"/proc/{pid}/io").read_text().partition("\nread_bytes:")[2].split()[0])
        return total

    def run_on(self, cores: set[int]) -> None:
        for pid in self._pids():
            for thread in Path(f"/proc/{pid}/task").glob("*"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), cores)

    def _pids(self) -> Iterator[int]:
        sessions = {process.pid for process in self._started.values()}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if os.getsid(pid) in sessions:
                    yield pid

    def _log_path(self, name: str) -> Path:
        return self._logs / f"{name.replace(' ', '-')}.log"
