"""Wall time and peak memory of `eval`, `generate` and `export`, each as a whole process, on runs ten times apart.

python benchmarks/model_commands.py [SIZE...] [--keep DIR]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = {
    "1M": "{n_layers: 4, n_heads: 4, d_model: 128}",
    "12M": "{n_layers: 7, n_heads: 6, d_model: 384}",
    "120M": "{n_layers: 17, n_heads: 12, d_model: 768}",
}
SENTENCE = "A turnout sends a train onto another track. "


def measure(*arguments):
    """The seconds and the megabytes that a command takes."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "turnout", *map(str, arguments)], stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"turnout {arguments[0]} failed")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{time.perf_counter() - started:.1f} s, {megabytes:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=list(SIZES), help=f"parameters: {', '.join(SIZES)}")
    parser.add_argument("--keep", type=Path, help="a folder in which the runs stay, for the next time")
    arguments = parser.parse_args()

    print("| Parameters | `eval`, 1,000 tokens | `eval`, 10,000 tokens | `generate`, 100 tokens | `export` |")
    print("|" + " --- |" * 5)
    with tempfile.TemporaryDirectory() as scratch:
        texts = [Path(scratch, f"{length}.txt") for length in (1_000, 10_000)]
        for text in texts:
            text.write_text((SENTENCE * 250)[: int(text.stem) + 1])
        for size in arguments.sizes:
            run = (arguments.keep or Path(scratch)) / size
            if not run.exists():
                settings = [f"model={SIZES[size]}", "model.seq_len=128", "train={steps: 1, global_batch: 1}"]
                measure("train", "base", f"run_dir={run}", f"data.train={texts[0]}", *settings)
            cells = [measure("eval", run, f"data.val={text}") for text in texts]
            cells += [measure("generate", run, "--max-tokens", 100), measure("export", run, f"{scratch}/{size}-out")]
            print(f"| {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
