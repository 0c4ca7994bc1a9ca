"""A step with experts, beside a dense model of equal active FLOPs and beside Transformers' `qwen3_moe`.

    python benchmarks/experts.py [--device cpu] [--turns 3]

The model has the sizes of `small`. Transformers has the same weights and the same balance loss, and is credited with
the faster of its `eager` and `grouped_mm` experts; `batched_mm` copies a matrix for each token. All take turns in one
process, and the median of the turns' ratios is reported.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from families import seconds, sizes, transformers_step, turnout_step

import turnout
from turnout.base.hardware import find_device

LAYERS, WIDTH, HEADS, ACTIVE_WIDTH, LENGTH, BATCH, VOCABULARY = 6, 384, 6, 1024, 256, 16, 256
MIXTURES = [(8, 2), (64, 8)]


def compare(experts, active, folder, arguments):
    device = find_device(arguments.device)
    dtype = "bf16" if device.fastest_dtype == torch.bfloat16 else "fp32"
    config = sizes(WIDTH, ACTIVE_WIDTH, HEADS, HEADS, num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
    config |= {"num_experts": experts, "num_experts_per_tok": active, "moe_intermediate_size": ACTIVE_WIDTH // active}
    config = transformers.AutoConfig.for_model("qwen3_moe", **config, norm_topk_prob=True, output_router_logits=True)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    np.save(folder / "tokens.npy", np.arange(10**5) % VOCABULARY)
    windows = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device=device.torch)

    common = [f"data.train={folder / 'tokens.npy'}", f"model.seq_len={LENGTH}", f"train.global_batch={BATCH}"]
    common += ["optimizer.lr=1e-5", f"precision.dtype={dtype}"]
    ours, plan = turnout_step([*common, f"model.init_from={folder / 'model'}"], device, windows)
    keys = "n_layers", "n_heads", "d_model", "vocab_size", "norm", "mlp", "positions", "bias", "qk_norm"
    same = [f"model.{key}={getattr(plan.shape, key)}" for key in keys]
    steps = [ours, turnout_step([*common, *same, f"model.d_mlp={ACTIVE_WIDTH}"], device, windows)[0]]
    for kind in ("eager", "grouped_mm"):
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", experts_implementation=kind)
        steps.append(transformers_step(peer.to(device.torch).train(), windows, dtype))

    turns = [[seconds(step, 0.5) for step in steps] for _ in range(1 + arguments.turns)][1:]
    rate = BATCH * LENGTH / statistics.median(turn[0] for turn in turns)
    dense, *peers = (statistics.median(turn[n] / turn[0] for turn in turns) for n in range(1, len(steps)))
    print(f"| {experts}, {active} active | {dtype} | {rate:,.0f} | {dense:.2f} | {min(peers):.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    turnout.tune_process()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Experts | Dtype | Tokens/s | Of the dense rate | Of Transformers' rate |\n|" + " --- |" * 5)
    for experts, active in MIXTURES:
        with tempfile.TemporaryDirectory() as folder:
            compare(experts, active, Path(folder), arguments)


if __name__ == "__main__":
    main()
