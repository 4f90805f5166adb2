"""Fingerprints a model's files, so that different weights with the same name get different keys."""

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
# The files that describe the model. The tokenizer's and the sampler's are left out: they change no KV, and only some
# runs download them.
_DESCRIPTIONS = re.compile(r"^(?!tokenizer|generation).*(config|index|params)\.json$|\.py$")
# No engine loads these, and only some downloads have them.
_TRAINING_STATE = re.compile(r"(training_args\.bin|(optimizer|scheduler|scaler|rng_state)(_\d+)?\.(bin|pt|pth))")
_READ_WHOLE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class WeightFiles:
    """The files of a model or a LoRA adapter. Two instances are equal if no file changed between finding them."""

    folder: Path
    stamps: tuple[tuple[str, int, int, int], ...]
    """Each file's name, size, modification time and change time."""

    @classmethod
    def find(
        cls, model: str | os.PathLike[str], *, revision: str | None = None, cache_dir: str | None = None
    ) -> "WeightFiles":
        """Find the files of a folder, a single file, or a model in the local Hugging Face cache.

        Nothing is downloaded.
        """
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
        """Return a hash that changes when the weights do.

        By default, large files are only sampled, so two copies of the weights differ if such a file's modification time
        was not preserved. With `content`, every byte is read once, and all copies agree.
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
    """Lists the model's files. Files in subfolders, such as training checkpoints, count only if an index names them."""
    names = {name for name in os.listdir(folder) if _WEIGHTS.search(name) or _DESCRIPTIONS.search(name)}
    for index in [name for name in names if name.endswith(".index.json")]:
        listed = json.loads((folder / index).read_bytes()).get("weight_map", {}).values()
        names.update(name for name in set(listed) if (folder / name).exists())
    return {name for name in names if (folder / name).is_file()}


def _parts_of(file: Path) -> set[str]:
    """Lists a single file, or all the parts if it is one part of a split GGUF file."""
    stem = re.sub(r"\d+-of-\d+\.gguf$", "", file.name)
    return {name for name in os.listdir(file.parent) if name.startswith(stem)} if stem != file.name else {file.name}


def _describe(path: Path, size: int, modified: int) -> list[object]:
    if size <= _READ_WHOLE_BYTES:
        return [hashlib.sha256(path.read_bytes()).hexdigest()]
    # Samples alone would miss a small edit. The hub's cache names a file by its digest, which covers that. Elsewhere
    # the modification time has to reveal the edit.
    real = path.resolve()
    is_blob = "blobs" in real.parts[-3:-1] and re.fullmatch(r"[0-9a-f]{64}", real.name)
    return [digest_of_samples(path, size), size, real.name if is_blob else modified]
