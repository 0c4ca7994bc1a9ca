"""The CPU kernel's attention with a sliding window, forward and backward, as a share of full attention's time.

python benchmarks/window.py [--length 4096] [--window 256]
"""

import argparse
import statistics
import timeit
from functools import partial

import torch

import turnout
from turnout.api import Mask
from turnout.base.hardware import find_device
from turnout_plugins.kernels import cpu
from turnout_plugins.kernels.attention import NativeAttention


def attend(inputs, window):
    backend = NativeAttention()
    out = backend.attend(*inputs, backend.serve(Mask(window=window), inputs[0]))
    torch.autograd.grad(out, inputs, out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--window", type=int, default=256)
    arguments = parser.parse_args()
    turnout.tune_process()
    cpu.register_kernels()
    dtype = find_device("cpu").fastest_dtype
    print(f"{dtype}\n\n| heads | head size | full | window | share |\n|" + " --- |" * 5)
    for heads, size in [(8, 64), (4, 128)]:
        inputs = [torch.randn(1, arguments.length, heads, size, dtype=dtype, requires_grad=True) for _ in range(3)]
        full, windowed = (
            statistics.median(timeit.repeat(partial(attend, inputs, window), number=1, repeat=7))
            for window in (None, arguments.window)
        )
        print(f"| {heads} | {size} | {1000 * full:.0f} ms | {1000 * windowed:.0f} ms | {windowed / full:.2f} |")


if __name__ == "__main__":
    main()
