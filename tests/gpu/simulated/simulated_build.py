"""Builds the extension's real host code against the test double, once for each state of the sources."""

import hashlib
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def build():
    sources = [*sorted(ROOT.glob("csrc/*.cpp")), HERE / "runtime.cpp", Path(nanobind.source_dir(), "nb_combined.cpp")]
    texts = [path.read_bytes() for path in (*sources, *sorted(ROOT.glob("csrc/*.h")), HERE / "cuda_runtime_api.h")]
    folder = ROOT / "build/simulated" / hashlib.sha256(repr((texts, sysconfig.get_paths())).encode()).hexdigest()[:16]
    library = folder / "_native.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        robin = Path(nanobind.include_dir()).parent / "ext/robin_map/include"
        includes = [f"-I{path}" for path in (HERE, ROOT / "csrc", nanobind.include_dir(), robin)]
        flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DKVPLUG_WITH_CUDA", *includes]
        flags.append(f"-I{sysconfig.get_paths()['include']}")

        def compile_one(source):
            speed = "-O1" if source.stem in ("runtime", "checksum", "stream_copy") else "-O0"
            subprocess.run(["c++", speed, *flags, "-c", source, "-o", folder / f"{source.stem}.o"], check=True)
            return folder / f"{source.stem}.o"

        with ThreadPoolExecutor(2) as threads:
            objects = list(threads.map(compile_one, reversed(sources)))
        # Under the driver's name, since the extension asks that library for the thread's context.
        subprocess.run(["c++", "-shared", "-Wl,-soname,libcuda.so.1", *objects, "-o", folder / "new.so"], check=True)
        (folder / "new.so").rename(library)
    return library
