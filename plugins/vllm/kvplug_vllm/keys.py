"""A request's keys. They are kvplug's own: vLLM's block hashes vary with its settings and need not be cryptographic."""

import json
from collections.abc import Mapping

import msgspec

import kvplug
from kvplug_vllm.facts import Prompt


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a request may give under "kvplug" in its `kv_transfer_params`."""

    tags: dict[str, str] = {}
    load: bool = True
    save: bool = True

    @classmethod
    def of(cls, prompt: Prompt) -> "Options":
        try:
            return msgspec.convert(prompt.params.get("kvplug", {}), cls)
        except msgspec.ValidationError as error:
            raise kvplug.InputError(f"kv_transfer_params.kvplug takes tags, load and save: {error}") from None


def keys_of(model: kvplug.Model, prompt: Prompt, own_tags: Mapping[str, str], lookahead: int) -> kvplug.Keys:
    """Each chunk's key also covers the `lookahead` tokens after it: the first go in a tag, and the rest move up."""
    tags = {**own_tags, **{f"request.{name}": value for name, value in Options.of(prompt).tags.items()}}
    media = list(prompt.media)
    if lookahead:
        early = [(item.id, item.start, item.tokens) for item in media if item.start < lookahead]
        tags["head"] = json.dumps([list(prompt.tokens[:lookahead]), early])
        spans = [(item.id, max(item.start - lookahead, 0), item.start + item.tokens - lookahead) for item in media]
        media = [kvplug.Media(name, start, end - start) for name, start, end in spans if end > start]
    return model.keys(prompt.tokens[lookahead:], salt=prompt.salt, tags=tags, media=media)
