"""Makes a request's keys. vLLM's block hashes are not used: they vary with its settings, and may be insecure."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

import kvplug
from kvplug_vllm.facts import Prompt

_MAX_NAMED = 8


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a request may give under "kvplug" in its `kv_transfer_params`."""

    tags: dict[str, str] = {}
    load: bool = True
    save: bool = True
    segments: Any = None
    report: bool = False
    retain_seconds: Annotated[float, msgspec.Meta(ge=0, le=86400)] | None = None

    @classmethod
    def of(cls, prompt: Prompt) -> "Options":
        # A request with a misplaced option may have meant not to be saved, so it is not cached at all.
        if misplaced := [advice for key in prompt.params if (advice := _instead_of(str(key)))]:
            raise kvplug.InputError(f"in kv_transfer_params, {'; '.join(misplaced[:_MAX_NAMED])}")
        try:
            return msgspec.convert(prompt.params.get("kvplug", {}), cls)
        except msgspec.ValidationError as error:
            valid = "tags, load and save, as well as segments, report and retain_seconds"
            raise kvplug.InputError(f"kv_transfer_params.kvplug takes {valid}: {error}") from None


def _instead_of(key: str) -> str | None:
    """Returns advice for a misplaced key of `kv_transfer_params`, or None if the key is not meant for a cache."""
    named = repr(key[:100])
    if key == "lmcache.skip_save":
        return f"""{named} is LMCache's: write "kvplug": {{"save": false}}"""
    if key.startswith("lmcache.tag."):
        return f"""{named} is LMCache's: write "kvplug": {{"tags": {{"NAME": "VALUE"}}}}, or cache_salt for a tenant"""
    if key.partition(".")[0] == "lmcache":
        return f"""{named} is LMCache's and has no equivalent: "kvplug" takes {", ".join(Options.__struct_fields__)}"""
    option = "save" if key == "skip_save" else key.removeprefix("kvplug.").removeprefix("kvplug_")
    # A bare "report" does not change what is cached, and may be another connector's.
    if option in Options.__struct_fields__ and key != "report":
        return f"""{named} is not read there: write "kvplug": {{"{option}": ...}}"""
    if key != "kvplug" and re.match(r"kv[_-]?plug", key, re.IGNORECASE):
        return f"""{named} is not read: kvplug's options go in an object under "kvplug\""""
    return None


class KeyRecipe(NamedTuple):
    """What a request's keys cover besides its tokens.

    With a draft model, a chunk's key must also cover the `lookahead` tokens after the chunk. So the prompt's first
    `lookahead` tokens go into a tag, and the other tokens are hashed that many positions earlier.
    """

    salt: str | None
    tags: Mapping[str, str]
    media: Sequence[kvplug.Media]
    lookahead: int

    @classmethod
    def of(cls, prompt: Prompt, own_tags: Mapping[str, str], lookahead: int) -> "KeyRecipe":
        tags = {**own_tags, **{f"request.{name}": value for name, value in Options.of(prompt).tags.items()}}
        if lookahead:
            early = [(item.id, item.start, item.tokens) for item in prompt.media if item.start < lookahead]
            tags["head"] = json.dumps([list(prompt.tokens[:lookahead]), early])
        return cls(prompt.salt, tags, _media_from(lookahead, prompt.media), lookahead)

    def keys(self, model: kvplug.Model, tokens: Sequence[int]) -> kvplug.Keys:
        # A slice copies the whole list, which takes longer than hashing it.
        tokens = tokens[self.lookahead :] if self.lookahead else tokens
        return model.keys(tokens, salt=self.salt, tags=self.tags, media=self.media)

    def tail_keys(self, model: kvplug.Model, whole: kvplug.Keys, start: int, tokens: Sequence[int]) -> kvplug.Keys:
        """Makes the keys of a tail. `tokens` begin at `start`, which is 0 or the end of a chunk of `whole`."""
        before = whole.digests[start // whole.chunk_tokens - 1].hex() if start else ""
        tags, media = {**self.tags, "tail after": before}, _media_from(start, self.media)
        return model.keys(tokens[self.lookahead :], salt=self.salt, tags=tags, media=media)


def _media_from(first: int, media: Sequence[kvplug.Media]) -> list[kvplug.Media]:
    """Returns the media with positions counted from the token `first`, and drops the parts before that token."""
    spans = [(item.id, max(item.start - first, 0), item.start + item.tokens - first) for item in media]
    return [kvplug.Media(name, start, end - start) for name, start, end in spans if end > start]
