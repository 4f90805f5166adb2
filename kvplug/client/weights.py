"""Tells a model's weights from others of the same name."""

import hashlib
import itertools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from kvplug.client.file_digests import digest_of_samples, digests_of
from kvplug.core.errors import InputError
from kvplug.core.keys import fingerprint

_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|gguf|tensors|npz)$")
# Not the tokenizer's or the sampler's: they change no KV, and are downloaded only by some runs.
_DESCRIPTIONS = re.compile(r"^(?!tokenizer|generation).*(config|index|params)\.json$|\.py$")
# No engine loads these, and only some downloads have them.
_TRAINING_STATE = re.compile(r"(training_args\.bin|(optimizer|scheduler|scaler|rng_state)(_\d+)?\.(bin|pt|pth))")
_READ_WHOLE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class WeightFiles:
    """The files of a model or an adapter. Two are equal if no file was touched between their making."""

    folder: Path
    stamps: tuple[tuple[str, int, int, int], ...]

    @classmethod
    def find(
        cls, model: str | os.PathLike[str], *, revision: str | None = None, cache_dir: str | None = None
    ) -> "WeightFiles":
        """From a folder, a file, or the name of a model in the local Hugging Face cache. It downloads nothing."""
        try:
            path = Path(model).expanduser()
            path = (path if path.exists() else _snapshot(os.fspath(model), revision, cache_dir)).absolute()
            folder, names = (path, _names_in(path)) if path.is_dir() else (path.parent, _parts_of(path))
            stats = {name: (folder / name).stat() for name in sorted(names)}
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot find the weights of {os.fspath(model)!r}: {error}") from None
        if path.is_dir() and not any(map(_WEIGHTS.search, names)):
            raise InputError(f"{path} holds no weights")
        return cls(folder, tuple((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()))

    def fingerprint(self, *, content: bool = False) -> str:
        """Changes when the weights do. Copies agree unless they have a large file whose time was not preserved.

        With `content` every byte is read, once, and all copies agree.
        """
        try:
            if content:
                names = [name for name, *_ in self.stamps]
                if len(names) > 1:
                    names = [name for name in names if not _TRAINING_STATE.fullmatch(name)]
                return "content-" + fingerprint([names, digests_of([self.folder / name for name in names])]).hex()[:32]
            described = [[name, _describe(self.folder / name, size, time)] for name, size, time, _ in self.stamps]
        except OSError as error:
            raise InputError(f"cannot read the weights in {self.folder}: {error}") from None
        return fingerprint(described).hex()[:32]


def _snapshot(name: str, revision: str | None, cache_dir: str | None) -> Path:
    try:
        from huggingface_hub import try_to_load_from_cache
    except ImportError:
        raise FileNotFoundError("there is no such path") from None
    for folder, known in itertools.product((cache_dir, None), ("config.json", "adapter_config.json", "params.json")):
        if isinstance(found := try_to_load_from_cache(name, known, cache_dir=folder, revision=revision), str):
            snapshot = Path(found).parent
            # Given a folder for the weights, engines still put the config in the default cache.
            elsewhere = Path(cache_dir or snapshot, *snapshot.parts[-3:])
            return elsewhere if elsewhere.is_dir() else snapshot
    raise FileNotFoundError("it is neither a path nor in the Hugging Face cache")


def _names_in(folder: Path) -> set[str]:
    """Not those in subfolders, such as a training run's checkpoints, unless an index names them."""
    names = {name for name in os.listdir(folder) if _WEIGHTS.search(name) or _DESCRIPTIONS.search(name)}
    for index in [name for name in names if name.endswith(".index.json")]:
        listed = json.loads((folder / index).read_bytes()).get("weight_map", {}).values()
        names.update(name for name in set(listed) if (folder / name).exists())
    return {name for name in names if (folder / name).is_file()}


def _parts_of(file: Path) -> set[str]:
    """A GGUF file may be the first of several."""
    stem = re.sub(r"\d+-of-\d+\.gguf$", "", file.name)
    return {name for name in os.listdir(file.parent) if name.startswith(stem)} if stem != file.name else {file.name}


def _describe(path: Path, size: int, modified: int) -> list[object]:
    if size <= _READ_WHOLE_BYTES:
        return [hashlib.sha256(path.read_bytes()).hexdigest()]
    # Samples would miss a small edit. The hub's cache names a file by its digest; elsewhere its time has to tell.
    real = path.resolve()
    is_blob = "blobs" in real.parts[-3:-1] and re.fullmatch(r"[0-9a-f]{64}", real.name)
    return [digest_of_samples(path, size), size, real.name if is_blob else modified]
