"""Hold `turnout check`'s memory estimate against the allocator's peak in a real step, each in fresh processes.

python -m benchmarks.check [SHAPE...] [KEY=VALUE...]
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import turnout
from tests.support.measuring import tensor_peak, write_tokens
from turnout.base.units import size
from turnout.testing.ranks import run_ranks

KEYS = ("model.n_layers", "model.n_heads", "model.d_model", "model.seq_len", "model.vocab_size", "train.global_batch")
SHAPES = {
    "tiny": (4, 4, 128, 64, 256, 12),
    "small": (6, 6, 384, 256, 256, 16),
    "wide-vocab": (4, 4, 256, 256, 50304, 8),
    "gpt2": (12, 12, 768, 1024, 50304, 2),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="SHAPE|KEY=VALUE", help=f"of {', '.join(SHAPES)}, or an override")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--blocks", nargs="+", default=["standard", "optimized"])
    arguments = parser.parse_args()
    shapes = [word for word in arguments.words if "=" not in word] or SHAPES
    print("| Shape | Ranks | Block | Recomputed | Estimate | Measured | Error |\n" + "| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        shared = ["device=cpu", f"data.train={write_tokens(Path(folder, 'tokens.npy'), 256)}"]
        shared += [word for word in arguments.words if "=" in word]
        for shape, ranks, block, recomputed in itertools.product(
            shapes, arguments.ranks, arguments.blocks, [False, True]
        ):
            overrides = [f"{key}={value}" for key, value in zip(KEYS, SHAPES[shape], strict=True)]
            overrides += [f"block={block}", f"train.activation_checkpointing={recomputed}", *shared]
            estimate = turnout.check("base", *overrides, nproc=ranks).memory.peak
            measured = max(run_ranks(ranks, tensor_peak, overrides, timeout=1800))
            cells = shape, ranks, block, recomputed, size(estimate), size(measured), f"{estimate / measured - 1:+.1%}"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
