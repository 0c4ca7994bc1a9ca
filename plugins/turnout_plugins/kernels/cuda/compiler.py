"""Compiling a kernel with NVRTC, which comes with PyTorch's CUDA builds and needs neither a toolkit nor a GPU."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from turnout.api import cache_folder, replacing, shipped
from turnout_plugins.kernels.cuda.program import Program

# With denormals flushed, an exponential is one instruction.
_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--ftz=true", "--ptxas-options=--verbose")
_DIGEST_BYTES = hashlib.sha256().digest_size


class Compiled(NamedTuple):
    cubin: bytes
    log: str
    """With the assembler's account of registers and spills."""


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a call to NVRTC or the driver, which return their status first."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA reported {status.name}")
    return values[0] if len(values) == 1 else values


def compile_program(program: Program, architecture: int) -> Compiled:
    """Machine code for a compute capability such as 90."""
    options = [*_OPTIONS, f"--gpu-architecture=sm_{architecture}", f"--include-path={shipped('csrc') / 'cuda'}"]
    unit = checked(nvrtc.nvrtcCreateProgram(program.source.encode(), b"entry.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), list(map(os.fsencode, options)))
        log = _fetch(unit, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f"NVRTC cannot compile {program.function} for sm_{architecture}: {log.strip()}")
        return Compiled(_fetch(unit, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def cached_cubin(program: Program, architecture: int) -> bytes:
    """The same from the cache, where it is kept under a digest of all that it depends on."""
    key = hashlib.sha256(f"{_toolchain()} {architecture} {program.source}".encode()).hexdigest()[:32]
    path = cache_folder("cuda") / f"{program.function}-{key}"
    with suppress(OSError):
        stored = path.read_bytes()
        # The driver trusts what it loads, so a damaged file must not reach it.
        if hashlib.sha256(cubin := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return cubin
    cubin = compile_program(program, architecture).cubin
    # Ranks that compile at once each write a file of their own, and need no lock. A full disk costs only time.
    with suppress(OSError), replacing(path) as draft:
        draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin


@cache
def _toolchain() -> str:
    digest = hashlib.sha256(repr((checked(nvrtc.nvrtcVersion()), _OPTIONS)).encode())
    for folder in ("common", "cuda"):
        for path in sorted((shipped("csrc") / folder).iterdir()):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _fetch(unit: Any, size: Any, read: Any) -> bytes:
    buffer = bytearray(checked(size(unit)))
    checked(read(unit, buffer))
    return bytes(buffer)
