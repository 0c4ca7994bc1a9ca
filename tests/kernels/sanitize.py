"""Run the CPU kernels under AddressSanitizer and UBSan, on random shapes and strides. It needs GCC.

    python -m tests.kernels.sanitize [--seeds 100] [native portable avx512]

`avx512` runs on emulated intrinsics, so on any processor, and the sanitizer sees its masked loads and stores.
"""

import argparse
import os
import subprocess
import sys

from tests.support.cpu_cases import CASES, EMULATED_AVX512, kernels_built_with, run_case, threads
from turnout_plugins.kernels.cpu import register_kernels
from turnout_plugins.kernels.cpu.build import INSTRUCTION_SETS, built, instruction_set

SANITIZE = (
    "-O1",
    "-g1",
    "-fsanitize=address,undefined",
    "-fno-sanitize=pointer-overflow,null",
    "-fno-sanitize-recover=all",
)
VARIANTS = {"native": INSTRUCTION_SETS[instruction_set()], "portable": (), "avx512": EMULATED_AVX512}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, default=100)
    arguments = parser.parse_args()
    flags = {name: (*VARIANTS[name], *SANITIZE) for name in arguments.variants}

    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        # The sanitizer must be the first library in the process, to see PyTorch's allocations.
        register_kernels()
        for variant in flags.values():
            built(variant)
        find = [["g++", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so")]
        preload = " ".join(subprocess.check_output(command, text=True).strip() for command in find)
        environment = os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}
        os.execve(sys.executable, sys.orig_argv, environment)

    for name, variant in flags.items():
        with kernels_built_with(variant):
            for seed in range(arguments.seeds):
                with threads(1 + seed % 3):
                    for case in CASES:
                        run_case(case, seed)
        print(f"{name}: {arguments.seeds * len(CASES)} cases, no fault", flush=True)


if __name__ == "__main__":
    main()
