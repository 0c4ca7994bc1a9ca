"""What 8-bit matmuls cost in validation loss, with a trial of the two that int8 leaves in 16 bits.

    python benchmarks/eight_bit.py shakespeare.txt [--shape tiny] [--steps 1000] [--seeds 2] [--variants NAME...]

All but `wide` are emulated, so their times mean nothing. The trials round each operand as int8 would, with a scale for
each row of the result's two sides. The weight gradient's scales then depend on the micro-batch, which is why Turnout
leaves that matmul in 16 bits.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from baseline import Shape
from steps import overrides

import turnout
from turnout.api import Kernels, LossBuilder


def rounded(x):
    """In int8, with a scale for each row."""
    scale = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (x / scale).round() * scale


class NarrowWeightGradient(Kernels):
    def matmul(self, left, right, out, *, add=False):
        super().matmul(rounded(left), rounded(right.T).T, out, add=add)


class NarrowProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return rounded(x) @ rounded(weight).T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return rounded(grad) @ rounded(weight.T).T, grad.T @ x


class NarrowOutput(LossBuilder):
    def build(self):
        def loss(hidden, head, labels, grad):
            logits = NarrowProjection.apply(hidden, head.weight[: head.size]).float()
            return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

        return loss


def emulated(matmul, kernels="reference"):
    return {"precision": {"matmul": matmul}, "block": {"kernels": kernels}}


VARIANTS = {
    "wide": {},
    "int8": emulated("int8"),
    "fp8": emulated("fp8"),
    "int8-gradient": emulated("int8", NarrowWeightGradient),
    "int8-output": emulated("int8") | {"loss": NarrowOutput},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, as in karpathy/char-rnn")
    parser.add_argument("--shape", type=Shape.parse, default="tiny", help="as baseline.py names them")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    arguments = parser.parse_args()
    common = [f"data.train={arguments.text}", "data.val_fraction=0.1", "eval.every=0", "optimizer.lr=1e-3"]
    common += [*overrides(arguments.shape), f"train.steps={arguments.steps}"]
    print("| Matmuls | Validation loss by seed | Mean |\n| --- | --- | --- |")
    for name in arguments.variants:
        losses = []
        for seed in range(17, 17 + arguments.seeds):
            with tempfile.TemporaryDirectory() as run:
                summary = turnout.train("base", *common, VARIANTS[name], f"seed={seed}", f"run_dir={run}", quiet=True)
            losses.append(summary.val_loss)
        print(f"| {name} | {', '.join(f'{loss:.4f}' for loss in losses)} | {statistics.mean(losses):.4f} |", flush=True)


if __name__ == "__main__":
    main()
