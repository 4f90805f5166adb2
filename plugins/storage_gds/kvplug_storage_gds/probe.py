"""Tries libcufile in a subprocess, since it spins for ever on some machines. This module is also that subprocess."""

import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from kvplug_storage_gds.library import CuFile


@cache  # a tier is made anew whenever the server restarts
def try_cufile(folder: Path, *, strict: bool, seconds: float) -> str | None:
    """Returns why libcufile cannot serve files in this folder, or None if it can."""
    command = [sys.executable, "-m", __name__, str(folder), str(int(strict)), str(seconds)]
    environment = {**os.environ, "PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"it could not be tried: {error}"
    if ended.returncode == -signal.SIGALRM:
        return f"libcufile did not answer within {seconds:g} s"
    lines = ended.stdout.strip().splitlines()
    return None if ended.returncode == 0 else lines[-1] if lines else f"libcufile ended with status {ended.returncode}"


def _main(folder: str, strict: str, seconds: str) -> None:
    # The subprocess sets its own alarm, so that it ends even if the engine has died.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, float(seconds))
    try:
        library = CuFile(strict=strict == "1")
        # Use the ledger's file if it exists, so that a read-only disk can be tried too.
        ledger = Path(folder, "kvplug-chunks/ledger")
        with (
            ledger.open("rb") if ledger.exists() else tempfile.NamedTemporaryFile(dir=folder) as file,
            library.handle(file.fileno(), writing=False),
        ):
            pass
    except OSError as error:
        print(" ".join(str(error).split()), flush=True)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
