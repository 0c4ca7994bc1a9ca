"""The whole `turnout train shakespeare` command, in seconds and in steps of the baseline's `tiny` shape.

    python -m benchmarks.time_to_loss shakespeare.txt

nanoGPT's CPU example trains that shape to a validation loss of 1.88, and costs about 2,500 such steps.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.commands import read_metrics, turnout

EXAMPLE_STEPS = 2500


def baseline_step(*options):
    command = [sys.executable, Path(__file__).with_name("baseline.py"), "tiny", *options]
    return json.loads(subprocess.check_output(command).splitlines()[-1])["step_seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, as in karpathy/char-rnn")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    step = min(baseline_step(), baseline_step("--compile"))
    print(f"The baseline's step takes {1000 * step:.1f} ms.")
    with tempfile.TemporaryDirectory() as folder:
        command = ["train", "shakespeare", f"data.train={arguments.text}", "device=cpu"]
        turnout(*command, "train.steps=1", f"run_dir={folder}/builds-the-kernels")
        for seed in range(17, 17 + arguments.seeds):
            began = time.perf_counter()
            turnout(*command, f"seed={seed}", f"run_dir={folder}/{seed}")
            seconds, loss = time.perf_counter() - began, read_metrics(f"{folder}/{seed}")[-1]["val_loss"]
            print(
                f"seed {seed}: val_loss {loss:.3f} in {seconds:.1f} s, or {seconds / step:.0f} baseline steps: "
                f"{EXAMPLE_STEPS * step / seconds:.1f} times as soon"
            )


if __name__ == "__main__":
    main()
