"""Lets the first forward pass begin while the later layers of its prefix are still being loaded."""

from collections.abc import Callable, Sequence
from typing import Any

import kvplug


class LoadFailedError(Exception):
    """Ends a forward pass whose prefix did not arrive, before any token is chosen."""


def wait_in_each(layers: Sequence[Any], load: kvplug.LayerFuture, tokens: int) -> None:
    """Makes each layer's first `update` wait until that layer is loaded. Nothing reads a layer before its `update`."""
    waiting = set(range(len(layers)))

    def waiting_update(index: int) -> Callable[..., Any]:
        def update(*args: Any, **kwargs: Any) -> Any:
            del layers[index].update
            waiting.remove(index)
            if not load.wait_layer(index) or (not waiting and load.result().tokens < tokens):
                raise LoadFailedError
            return layers[index].update(*args, **kwargs)

        return update

    for index, layer in enumerate(layers):
        layer.update = waiting_update(index)


class StreamerAfterPrompt:
    """Wraps a streamer for a second try at `generate`. It skips the prompt, which the first try has streamed."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._has_skipped = streamer, False

    def put(self, tokens: Any) -> None:
        if self._has_skipped:
            self._streamer.put(tokens)
        self._has_skipped = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)
