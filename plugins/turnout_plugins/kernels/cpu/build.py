"""Compiling csrc/cpu at first use, for this processor, into a cache."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from turnout.api import Unavailable, cache_folder, publish, shipped

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
INSTRUCTION_SETS = {
    "avx512-bf16": (*_AVX512, "-mavx512bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon-bf16": ("-march=armv8.2-a+bf16",),
    "portable": (),
}
_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno")


def instruction_set() -> str:
    """The best that this processor has. On x86, `ATEN_CPU_CAPABILITY` lowers it, as it does for PyTorch."""
    level, features = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities()
    if level == "AVX512":
        return "avx512-bf16" if features.get("avx512_bf16") else "avx512"
    if level == "AVX2":
        return "avx2"
    return "neon-bf16" if features.get("bf16") else "portable"


def built(flags: Sequence[str]) -> Path:
    """The library for these compiler flags. Unlike machines may share the cache, so its name says what it fits."""
    csrc, flags = shipped("csrc"), (*_FLAGS, *flags)
    files = sorted([*csrc.glob("common/*.h"), *csrc.glob("cpu/*.h"), *csrc.glob("cpu/*.cpp")])
    target = (flags, torch.__version__, platform.system(), platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(b"".join([repr(target).encode(), *map(Path.read_bytes, files)])).hexdigest()
    library = cache_folder("kernels") / f"cpu-{digest[:20]}.so"
    if not library.exists():
        with library.with_suffix(".lock").open("w") as lock:
            # The lock only spares other ranks the same work, and it ends with the process that holds it.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile([file for file in files if file.suffix == ".cpp"], flags, library)
    return library


def _compile(sources: Sequence[Path], flags: Sequence[str], library: Path) -> None:
    command = [*_compiler(), *flags]

    def run(*arguments: str | Path) -> None:
        result = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace")
        if result.returncode:
            log = library.with_suffix(".log")
            log.write_text(f"{shlex.join(map(str, result.args))}\n{result.stdout}{result.stderr}")
            raise Unavailable(f"{command[0]} could not build the kernels; its messages are in {log}")

    with tempfile.TemporaryDirectory(dir=library.parent) as name:
        objects, linked = [Path(name, f"{source.stem}.o") for source in sources], Path(name, library.name)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda source, to: run("-c", source, "-o", to), sources, objects))
        run("-shared", *objects, "-o", linked)
        publish(linked, library)


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if not shutil.which(command[0]):
            raise Unavailable(f"CXX names the compiler {command[0]}, which was not found")
        return command
    if found := next(filter(shutil.which, ("c++", "g++", "clang++")), None):
        return [found]
    raise Unavailable("no C++ compiler was found; install g++ or clang++, or name one in CXX")
