"""A real `kvplug serve`, for tests."""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class ServerProcess:
    """A server in a subprocess, started at once on an address of its own. Give `config` to its clients."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        # Not in a test's own folder, whose path may be too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="kvplug-"))
        self.address = f"ipc://{self.folder}/cache.sock"
        self.config = {"server": self.address}
        self.config_file = self.folder / "kvplug.json"
        self.config_file.write_text(json.dumps({**self.config, **(config or {})}))
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-m", "kvplug.cli", "serve", "--config", str(self.config_file)]
        self.process = subprocess.Popen(command)

    def stop(self, number: int = signal.SIGTERM) -> int:
        """Sends the signal `number`, and returns the server's exit status."""
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait()

    def zero_pool(self) -> None:
        """Overwrites the pool with zeros, as a control in tests of engines.

        Lookups still hit, so an engine that really uses the loaded bytes must then give a different answer.
        """
        descriptors = Path(f"/proc/{self.process.pid}/fd").iterdir()
        pool = next(path for path in descriptors if path.resolve().name.startswith("memfd:kvplug"))
        with pool.open("r+b") as file:
            file.write(bytes(pool.stat().st_size))

    def close(self) -> None:
        self.stop(signal.SIGKILL)
        shutil.rmtree(self.folder)

    def __enter__(self) -> "ServerProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
