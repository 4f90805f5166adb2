"""The `blake3` hasher, for CPUs without SHA instructions."""

import kvplug


def _create(_: object) -> kvplug.Hasher:
    try:
        from blake3 import blake3
    except ImportError:
        raise kvplug.PluginError("hasher 'blake3' needs the extra kvplug[blake3]: `pip install blake3`") from None
    return lambda data: blake3(data).digest()


@kvplug.hookimpl
def kvplug_hashers() -> list[kvplug.Provider[kvplug.Hasher]]:
    return [kvplug.Provider("blake3", _create)]
