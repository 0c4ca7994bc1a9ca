"""Check Turnout on one GPU: its tests, each kernel's speed, and whole steps beside compiled PyTorch.

    python benchmarks/gpu_check.py [--out FILE] [--only PART...] [--models SHAPE...] [--rehearse]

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
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import steps
import torch
from baseline import Shape
from gpu import attention, kernels, meshes, race

from turnout.api import Precision
from turnout.base.hardware import find_device
from turnout_plugins.kernels import cuda

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfs", "--disable-warnings", "-p", "no:cacheprovider"]
TESTS = ["tests/gpu", "tests/commands/test_on_gpu.py", "tests/mesh/test_context.py", "tests/data/test_loader.py"]
PARTS = ["tests", "steps", "meshes", "kernels", "attention", "sanitizer"]
"""The most valuable first."""


@dataclass(frozen=True)
class Sizes:
    device: str
    elements: int
    attention: list[tuple[int, int, int, int]]
    models: list[str]


def choose_sizes(rehearse):
    if rehearse:
        return Sizes("cpu", 2**16, [(1, 400, 2, 8)], ["1,2,32,16,256,2"])
    roomy = find_device("cuda").memory > 70 * 2**30
    models = ["gpu-124m", "gpu-llama-1b"] if roomy else ["12,12,768,1024,50304,8"]
    return Sizes("cuda", 2**27 if roomy else 2**25, [(64, 1024, 12, 64), (4, 2048, 16, 128)], models)


def sanitizer_checks():
    """Commands by name. The sanitizer sees a stray access only if each tensor is an allocation of its own."""
    for tool in ("memcheck", "racecheck"):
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


def test_table(sizes, parts):
    """Meanwhile the compiler's caches are filled for the baselines, since no time is being taken yet."""
    command = [*PYTEST, *(["-n", "6"] if find_spec("xdist") else []), *TESTS, "-k", "gpu or cuda"]
    with ThreadPoolExecutor() as threads:
        row = threads.submit(run_check, "Tests", command)
        for residual in ("fp32", "bf16") if "steps" in parts else ():
            threads.submit(
                lambda dtype: [in_own_process(race.warm, name, dtype, sizes.device) for name in sizes.models], residual
            )
    return [["Check", "Result", "Last line"], row.result()]


def sanitizer_table():
    if not shutil.which("compute-sanitizer"):
        return [["Check", "Result"], ["compute-sanitizer", "not run, since it is not on the PATH"]]
    with ThreadPoolExecutor() as threads:
        return [["Check", "Result", "Last line"], *threads.map(lambda check: run_check(*check), sanitizer_checks())]


def kernel_table(sizes):
    with kernel_context(sizes.device):
        return list(kernels.table(sizes.device, sizes.elements))


def attention_table(sizes):
    return list(attention.table(sizes.device, sizes.attention))


def step_table(sizes):
    yield ["Model", "Contender", "Step", "Tokens/s", *race.KINDS, "Other", "Largest other kernels"]
    for name in sizes.models:
        shape = Shape.parse(name)
        for contender, label in race.CONTENDERS.items():
            found = in_own_process(race.measure, name, contender, sizes.device, 2.0 if sizes.device == "cuda" else 0)
            rate = f"{shape.batch * shape.length / found['step_seconds']:,.0f}"
            kinds = [f"{1000 * seconds:.1f} ms" for seconds in race.by_kind(found["kernels"]).values()]
            others = [
                (key, seconds) for key, seconds in found["kernels"].most_common() if race.by_kind({key: 1})["Other"]
            ]
            largest = ", ".join(
                f"`{key.removeprefix('void at::native::')[:70]}` {1000 * s:.1f}" for key, s in others[:12]
            )
            yield [name, label, steps.cell(found), rate, *kinds, largest]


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
    parser.add_argument("--models", nargs="+", metavar="SHAPE", help="for the steps, as baseline.py names them")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error(f"PyTorch {torch.__version__} sees no GPU here. --rehearse runs the logic without one.")
    if not entry_points(group="turnout", name="turnout"):
        parser.error("Turnout's plugins are found through its installation. Run: python -m pip install -e . pytest")

    began, sizes, sections = time.perf_counter(), choose_sizes(arguments.rehearse), []
    sizes = replace(sizes, models=arguments.models or sizes.models)
    tables = {
        "tests": lambda: test_table(sizes, arguments.only),
        "meshes": lambda: meshes.table(sizes.device),
        "sanitizer": sanitizer_table,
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
