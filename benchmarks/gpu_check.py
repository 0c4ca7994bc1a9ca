"""Check Turnout on one GPU: its tests, whole steps beside compiled PyTorch, several ranks, and each kernel's speed.

    python benchmarks/gpu_check.py [--out FILE] [--only PART...] [--models SHAPE...] [--minutes M] [--rehearse]

The most valuable parts come first. Each row is printed and written to FILE as soon as it is known, and the check stops
when its time is up. It exits with 1 if a check failed or was cut short. `--rehearse` runs the same logic on the CPU at
toy sizes, where the figures mean nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import torch
from gpu import attention, kernels, meshes, race

from turnout.api import Precision
from turnout.base.hardware import find_device
from turnout_plugins.kernels import cuda

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfs", "--disable-warnings", "-p", "no:cacheprovider"]
TESTS = ["tests/gpu", "tests/commands/test_on_gpu.py", "tests/mesh/test_context.py", "tests/data/test_loader.py"]
PARTS = ["tests", "meshes", "steps", "kernels", "attention", "sanitizer"]
"""In their order. The contenders of `steps` compile during the first two, which time nothing."""


@dataclass(frozen=True)
class Sizes:
    device: str
    elements: int
    attention: list[tuple[int, int, int, int]]
    models: list[str]


def choose_sizes(arguments):
    if arguments.rehearse:
        sizes = Sizes("cpu", 2**16, [(1, 400, 2, 8)], ["1,2,32,16,256,2"])
    else:
        roomy = find_device("cuda").memory > 70 * 2**30
        large = ["gpu-124m", "gpu-llama-1b", "gpu-1b", "gpu-llama-8b-slice"] if roomy else ["12,12,768,1024,50304,8"]
        sizes = Sizes("cuda", 2**27 if roomy else 2**25, [(64, 1024, 12, 64), (4, 2048, 16, 128)], ["gpu-10m", *large])
    return replace(sizes, models=arguments.models or sizes.models)


def run_check(name, command):
    result = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(f"{name}:\n{result.stdout}", flush=True)
    return [name, "FAILED" if result.returncode else "passed", result.stdout.strip().rpartition("\n")[2].strip("= ")]


def test_table():
    yield ["Check", "Result", "Last line"]
    yield run_check("Tests", [*PYTEST, *(["-n", "6"] if find_spec("xdist") else []), *TESTS, "-k", "gpu or cuda"])


def sanitizer_checks():
    """Commands by name. The sanitizer sees a stray access only if each tensor is an allocation of its own."""
    for tool in ("memcheck", "racecheck"):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=turnout_"]
        # cuda-bindings probes for driver functions that may be absent, which memcheck would count as errors.
        sanitizer += ["--report-api-errors", "no"] if tool == "memcheck" else []
        tests = "tests/gpu/test_kernels.py::test_kernels_match_float64"
        yield f"compute-sanitizer, {tool}", ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitizer, *PYTEST, tests]


def sanitizer_table():
    yield ["Check", "Result", "Last line"]
    if not shutil.which("compute-sanitizer"):
        yield ["compute-sanitizer", "not run, since it is not on the PATH", ""]
        return
    with ThreadPoolExecutor() as threads:
        yield from threads.map(lambda check: run_check(*check), sanitizer_checks())


def kernel_context(device):
    """Loads the kernels. A rehearsal gives their launches to the tests' imitation of a GPU."""
    if device == "cuda":
        cuda.load(find_device(device), Precision())
        return nullcontext()
    sys.path.append(str(ROOT))
    from tests.support.cuda_host import Host, cuda_kernels_on

    return cuda_kernels_on(Host())


def kernel_table(sizes):
    with kernel_context(sizes.device):
        yield from kernels.table(sizes.device, sizes.elements)


def report(path, text):
    print(text, flush=True)
    with path.open("a", encoding="utf-8") as file:
        print(text, file=file)


def run_parts(arguments):
    os.setpgid(0, 0)
    began, sizes = time.perf_counter(), choose_sizes(arguments)
    report(arguments.out, f"{find_device(sizes.device).name}, PyTorch {torch.__version__}")
    tables = {
        "tests": test_table(),
        "meshes": meshes.table(sizes.device),
        "steps": race.Race(sizes.models if "steps" in arguments.only else [], sizes.device).table(),
        "kernels": kernel_table(sizes),
        "attention": attention.table(sizes.device, sizes.attention),
        "sanitizer": sanitizer_table(),
    }
    for part in (part for part in PARTS if part in arguments.only):
        report(arguments.out, f"\n## {part}, from {time.perf_counter() - began:.0f} s\n")
        try:
            header = next(tables[part])
            report(arguments.out, f"| {' | '.join(header)} |\n|{' --- |' * len(header)}")
            for row in tables[part]:
                report(arguments.out, f"| {' | '.join(row)} |")
        except Exception:
            traceback.print_exc()
            report(arguments.out, f"\nThe table of {part} FAILED.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", metavar="SHAPE", help="for the steps, as baseline.py names them")
    parser.add_argument("--minutes", type=float, default=7.75, help="when to stop")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error(f"PyTorch {torch.__version__} sees no GPU here. --rehearse runs the logic without one.")
    if not entry_points(group="turnout", name="turnout"):
        parser.error("Turnout's plugins are found through its installation. Run: python -m pip install -e . pytest")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text("")
    # The parts run in a process group of their own, so that all of it can be ended at once.
    began, parts = time.perf_counter(), get_context("spawn").Process(target=run_parts, args=(arguments,))
    parts.start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        parts.join(60 * arguments.minutes)
    ended = parts.exitcode == 0
    parts.kill()
    with suppress(ProcessLookupError):
        os.killpg(parts.pid, signal.SIGKILL)
    report(arguments.out, f"\n{'Checked in' if ended else 'Cut short after'} {time.perf_counter() - began:.0f} s.")
    sys.exit(not ended or "FAILED" in arguments.out.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
