"""The engines that are alive. A side that fails leaves the fleet with its reason, and the others go on."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from .engine import Engine
from .processes import SideError
from .sides import Side
from .workloads import NothingToReuse


class Fleet:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._engines: dict[str, Engine] = {}
        self.failures: dict[str, str] = {}  # by side

    @property
    def engines(self) -> list[Engine]:
        return list(self._engines.values())

    def __contains__(self, engine: Engine) -> bool:
        return engine in self.engines

    def arrange(self, sides: Sequence[type[Side]], *, with_disk: bool) -> None:
        """Afterwards these sides run, except those that have failed. Engines that fit are kept."""
        wanted = {side.name: with_disk and side.has_connector for side in sides}
        for name, engine in list(self._engines.items()):
            if wanted.get(name) != bool(engine.disk):
                self._engines.pop(name).stop()
        new = [side for side in sides if side.name not in self._engines and side.name not in self.failures]
        for side in new:
            self._engines[side.name] = Engine(side, self._logs, with_disk=wanted[side.name])
        self.in_parallel(_start, [self._engines[side.name] for side in new])

    def in_parallel(self, work: Callable[[Engine], None], engines: Sequence[Engine]) -> None:
        """For work that is not timed."""

        def guarded(engine: Engine) -> None:
            with self.guard(engine):
                work(engine)

        threads = ThreadPoolExecutor(max(len(engines), 1))
        try:
            list(threads.map(guarded, engines))
        finally:
            threads.shutdown(wait=False)  # after Ctrl-C, the threads end when their engines do

    @contextmanager
    def guard(self, engine: Engine) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - one side's failure must not lose the others' results
            self.fail(engine, error)

    def fail(self, engine: Engine, error: BaseException) -> None:
        reason = str(error) if isinstance(error, SideError) else f"{type(error).__name__}: {error}"
        if logged := engine.processes.last_exception():
            reason += f"; the last exception in its logs is {logged}"
        (engine.folder / "failure.log").write_text("".join(traceback.format_exception(error)))
        print(f"{engine.side.label} failed: {reason}\n  Its logs are in {engine.folder}", flush=True)
        self.failures[engine.side.name] = reason
        self._engines.pop(engine.side.name, None)
        engine.stop()

    def forgive(self, names: set[str]) -> None:
        """These sides start again at the next `arrange`."""
        self.failures = {name: reason for name, reason in self.failures.items() if name not in names}

    def close(self) -> None:
        for engine in self.engines:
            engine.stop()


def _start(engine: Engine) -> None:
    """An engine's first requests are slow, and so are a connector's first save and load."""
    engine.start()
    prompt = NothingToReuse().text(140, "warm-up")
    for _ in range(2):
        engine.ask(prompt, 2)
        engine.processes.wait_until_idle()
        engine.empty_own_cache()
