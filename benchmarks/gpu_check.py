"""Check Turnout on one GPU: its tests, each kernel's speed, and whole steps beside compiled PyTorch.

    python benchmarks/gpu_check.py [--out FILE] [--only PART...] [--rehearse]

It prints its tables, writes them to FILE, and exits with 1 if a check failed. `--rehearse` runs the same logic on
the CPU at toy sizes, where the figures mean nothing.
"""

import argparse
import shutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import steps
import torch
from baseline import Shape
from gpu import attention, kernels

from turnout.api import Precision
from turnout.base.hardware import find_device
from turnout_plugins.kernels import cuda

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfs", "--disable-warnings", "-p", "no:cacheprovider"]
TESTS = ["tests/gpu", "tests/commands/test_on_gpu.py", "tests/mesh/test_context.py", "tests/data/test_loader.py"]
PARTS = ["tests", "kernels", "attention", "steps"]


@dataclass(frozen=True)
class Sizes:
    device: str
    elements: int
    attention: list[tuple[int, int, int, int]]
    models: list[str]


def choose_sizes(rehearse):
    if rehearse:
        return Sizes("cpu", 2**16, [(1, 400, 2, 8)], ["1,2,32,16,64,2"])
    roomy = find_device("cuda").memory > 70 * 2**30
    models = ["gpu-124m", "gpu-1b"] if roomy else ["12,12,768,1024,50304,8"]
    return Sizes("cuda", 2**27 if roomy else 2**25, [(64, 1024, 12, 64), (4, 2048, 16, 128)], models)


def checks():
    """Commands by name. The sanitizer sees a stray access only if each tensor is an allocation of its own."""
    workers = ["-n", "6"] if find_spec("xdist") else []
    yield "Tests", [*PYTEST, *workers, *TESTS, "-k", "gpu or cuda"]
    for tool in ("memcheck", "racecheck") if shutil.which("compute-sanitizer") else ():
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=turnout_"]
        # cuda-bindings probes for driver functions that may be absent, which memcheck would count as errors.
        sanitizer += ["--report-api-errors", "no"] if tool == "memcheck" else []
        tests = "tests/gpu/test_kernels.py::test_kernels_match_float64"
        yield f"compute-sanitizer, {tool}", ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitizer, *PYTEST, tests]


def run_check(name, command):
    result = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(f"{name}:\n{result.stdout}", flush=True)
    return [name, "FAILED" if result.returncode else "passed", result.stdout.strip().rpartition("\n")[2].strip("= ")]


def kernel_context(device):
    """Loads the kernels. A rehearsal gives their launches to the tests' imitation of a GPU."""
    if device == "cuda":
        cuda.load(find_device(device), Precision())
        return nullcontext()
    sys.path.append(str(ROOT))
    from tests.support.cuda_host import Host, cuda_kernels_on

    return cuda_kernels_on(Host())


def time_baseline(sizes, name, seconds):
    rival = "compiled" if sizes.device == "cuda" else "eager"
    options = SimpleNamespace(device=sizes.device, dtype=None, seconds=seconds, against=[rival])
    return steps.time_rivals(name, options)[rival]


def check_table(sizes, parts):
    """The checks run side by side. Meanwhile the compiler's caches are filled, since no time is being taken yet."""
    with ThreadPoolExecutor() as threads:
        rows = [threads.submit(run_check, *check) for check in checks()]
        if "kernels" in parts:
            threads.submit(in_own_process, warm_kernels, sizes)
        if "steps" in parts:
            time_baseline(sizes, sizes.models[-1], seconds=0)
    missing = [] if shutil.which("compute-sanitizer") else [["compute-sanitizer", "not run", "It is not on the PATH"]]
    return [["Check", "Result", "Last line"], *(row.result() for row in rows), *missing]


def warm_kernels(sizes):
    with kernel_context(sizes.device):
        for work in kernels.workloads(sizes.device, sizes.elements):
            work.make_rival()()


def kernel_table(sizes):
    with kernel_context(sizes.device):
        return list(kernels.table(sizes.device, sizes.elements))


def attention_table(sizes):
    return list(attention.table(sizes.device, sizes.attention))


def step_table(sizes):
    rate, peak = in_own_process(steps.matrix_rate, sizes.device, None), find_device(sizes.device).peak_flops
    options = SimpleNamespace(device=sizes.device, dtype=None, seconds=3.0 if sizes.device == "cuda" else 0.0, set=[])
    rows = [["Model", "Turnout", "Compiled PyTorch", "Speed-up", "Memory", "Tokens/s", "MFU"]]
    for name in sizes.models:
        shape = Shape.parse(name)
        ours, theirs = steps.time_turnout(shape, rate, options), time_baseline(sizes, name, options.seconds)
        seconds = ours["step_seconds"]
        ratios = f"{theirs['step_seconds'] / seconds:.2f}", f"{ours['peak_memory'] / theirs['peak_memory']:.0%}"
        speed = f"{shape.batch * shape.length / seconds:,.0f}", f"{ours['share'] * rate / peak:.0%}" if peak else ""
        rows.append([name, steps.cell(ours), steps.cell(theirs), *ratios, *speed])
    return rows


def in_own_process(function, *arguments):
    """A process gives all its GPU memory back when it ends."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def markdown(rows):
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error(f"PyTorch {torch.__version__} sees no GPU here. --rehearse runs the logic without one.")
    if not entry_points(group="turnout", name="turnout"):
        parser.error("Turnout's plugins are found through its installation. Run: python -m pip install -e . pytest")

    began, sizes, sections = time.perf_counter(), choose_sizes(arguments.rehearse), []
    tables = {
        "tests": lambda: check_table(sizes, arguments.only),
        "kernels": lambda: in_own_process(kernel_table, sizes),
        "attention": lambda: in_own_process(attention_table, sizes),
        "steps": lambda: step_table(sizes),
    }

    def report(text):
        sections.append(text)
        print(text, end="\n\n", flush=True)
        arguments.out.write_text("\n\n".join(sections) + "\n", encoding="utf-8")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    report(f"{find_device(sizes.device).name}, PyTorch {torch.__version__}")
    for part in (part for part in PARTS if part in arguments.only):
        try:
            report(markdown(tables[part]()))
        except (Exception, SystemExit):
            traceback.print_exc()
            report(f"The table of {part} FAILED.")
        print(f"({time.perf_counter() - began:.0f} s so far)\n", flush=True)
    report(f"Checked in {time.perf_counter() - began:.0f} s.")
    sys.exit(any("FAILED" in section for section in sections))


if __name__ == "__main__":
    main()
