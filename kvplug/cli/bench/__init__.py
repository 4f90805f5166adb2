"""`kvplug bench`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from kvplug.cli.options import AsJson, ConfigFile, print_json, size_of
from kvplug.cli.shapes import SHAPES
from kvplug.config import load_config
from kvplug.core.errors import InputError, PluginError, suggestion
from kvplug.core.sizes import format_size
from kvplug.memory import free_memory

_MIN_POOL_BYTES = 32 * 1024**2


def bench(
    config: ConfigFile = None,
    shape: Annotated[list[str] | None, typer.Option(help=f"Of these, all by default: {', '.join(SHAPES)}.")] = None,
    size: Annotated[str, typer.Option(help="How much KV each round moves.")] = "512MiB",
    rounds: Annotated[int, typer.Option(min=1, help="Each figure is their median.")] = 5,
    device: Annotated[str | None, typer.Option(help="Where the KV lies; by default on a GPU, if there is one.")] = None,
    as_json: AsJson = False,
    pool_size: Annotated[
        str | None, typer.Option(help="The pool whose set-up is timed; by default 4 times --size.")
    ] = None,
) -> None:
    """Measure each executor and each of the config's tiers, beside this machine's limit, and a pool's set-up.

    It uses a pool of its own, and removes what it writes to the tiers. A tier that is full evicts as much.
    """
    for name in shape or ():
        if name not in SHAPES:
            raise InputError(f"--shape: there is no {name!r}; {suggestion(name, SHAPES)}")
    nbytes = size_of("--size", size)
    pool_bytes = min(4 * nbytes, free_memory() // 4) if pool_size is None else size_of("--pool-size", pool_size)
    # Whole pages, and room for a chunk.
    pool_bytes = max(pool_bytes + -pool_bytes % 4096, _MIN_POOL_BYTES)
    if pool_bytes > free_memory():
        raise InputError(
            f"--pool-size: {format_size(pool_bytes)} is more than the {format_size(free_memory())} that is free"
        )
    settings = load_config(config)
    if find_spec("torch") is None:
        raise PluginError("kvplug bench needs torch; run it in the engine's environment")
    from kvplug.cli.bench.run import run
    from kvplug.cli.tables import print_bench

    report = run(settings, {name: SHAPES[name] for name in shape or SHAPES}, nbytes, pool_bytes, rounds, device)
    if as_json:
        print_json(report)
    else:
        print_bench(report)
