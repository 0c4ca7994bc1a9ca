"""Each family's training step beside Transformers' and beside `optimized`, at a published width.

    python benchmarks/families.py [FAMILY...] [--device cpu] [--layers 2] [--seq-len 512] [--batch 2] [--generate]

A model has the width, heads and MLP of a published one, and fewer layers and ids. Both libraries start from the same
random weights, and take whole steps on the same tokens: matmuls in `--dtype`, fp32 weights, clipping and AdamW.
`optimized` is the standard block at the same sizes, with no QK-norm or window, and its share counts each FLOP alike.
They take turns in one process, and the median of the turns' ratios is reported.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from generate import compare as compare_generation

import turnout
from turnout.api import Batch, World
from turnout.base.hardware import find_device
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan
from turnout.training.step import train_step


def sizes(width, mlp, heads, kv_heads, **others):
    named = {"hidden_size": width, "intermediate_size": mlp, "num_attention_heads": heads}
    return named | {"num_key_value_heads": kv_heads} | others


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": sizes(2048, 8192, 32, 8, rope_scaling=LLAMA3 | {"original_max_position_embeddings": 8192}),  # 3.2 1B
    "mistral": sizes(2048, 7168, 16, 4, sliding_window=256),  # Half of 7B's width
    "qwen2": sizes(896, 4864, 14, 2),  # 2.5 0.5B
    "qwen3": sizes(1024, 3072, 16, 8, head_dim=128),  # 0.6B
    "smollm3": sizes(2048, 11008, 16, 4, no_rope_layer_interval=2),  # 3B
    "phi3": sizes(1536, 4096, 16, 16),  # Half of mini's width
    "olmo2": sizes(2048, 8192, 16, 16),  # 1B
    "gpt_neox": sizes(1024, 4096, 16, 16),  # Pythia 410M
    "gemma3_text": sizes(1152, 6912, 4, 1, head_dim=256, sliding_window=256, sliding_window_pattern=2),  # 1B
}
_SAME_IN_OPTIMIZED = (
    *("n_layers", "n_heads", "n_kv_heads", "head_dim", "d_model", "d_mlp", "vocab_size"),
    *("norm", "mlp", "positions", "bias", "tie_embeddings"),
)


def turnout_step(settings, device, windows):
    """A function that takes a step and gives its loss, and the plan of that step."""
    job = assemble(make_plan(load_recipe("base", settings), World(), device))
    return lambda: train_step(job, 1, Batch.from_windows(windows)).outcome().metrics["loss"], job.plan


def transformers_step(model, windows, dtype):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens, labels = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()

    def step():
        with torch.autocast(windows.device.type, torch.bfloat16, enabled=dtype == "bf16"):
            loss = model(tokens, labels=labels, shift_labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def seconds(step, least):
    began, steps = time.perf_counter(), 0
    while not steps or time.perf_counter() < began + least:
        step()
        steps += 1
    return (time.perf_counter() - began) / steps


def save_peer(family, folder, arguments):
    values = FAMILIES[family] | {"num_hidden_layers": arguments.layers, "vocab_size": arguments.vocab}
    values |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")) | {"max_position_embeddings": 32_768}
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **values))
    peer.save_pretrained(folder / "model")
    return peer


def compare_steps(family, peer, folder, arguments):
    device = find_device(arguments.device)
    np.save(folder / "tokens.npy", np.arange(10**5) % 256)
    windows = torch.randint(arguments.vocab, (arguments.batch, arguments.seq_len + 1), device=device.torch)
    common = [f"data.train={folder / 'tokens.npy'}", f"model.seq_len={arguments.seq_len}"]
    common += [f"train.global_batch={arguments.batch}", "optimizer.lr=1e-5", f"precision.dtype={arguments.dtype}"]
    ours, plan = turnout_step([*common, f"model.init_from={folder / 'model'}"], device, windows)
    same = [f"model.{key}={getattr(plan.shape, key)}" for key in _SAME_IN_OPTIMIZED]
    optimized, plain = turnout_step([*common, *same], device, windows)
    theirs = transformers_step(peer.to(device.torch).train(), windows, arguments.dtype)

    first = [step() for step in (ours, theirs, optimized)]
    turns = [[seconds(step, arguments.seconds) for step in (ours, theirs, optimized)] for _ in range(arguments.turns)]
    rates = [plan.step_tokens / statistics.median(turn[n] for turn in turns) for n in (0, 1)]
    speedup, share = (statistics.median(turn[n] / turn[0] for turn in turns) for n in (1, 2))
    share *= plan.cost.flops_per_token / plain.cost.flops_per_token
    cells = [family, f"{rates[0]:,.0f}", f"{rates[1]:,.0f}", f"{speedup:.2f}", f"{share:.2f}"]
    print(f"| {' | '.join(cells)} | {first[0]:.3f}, {first[1]:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", choices=FAMILIES, metavar="FAMILY")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--vocab", type=int, default=16_384)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn, at least")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--generate", action="store_true", help="time greedy generation in place of steps")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], help="by default bf16, unless the device only emulates it")
    parser.set_defaults(modes=["greedy"], tokens=64, prompt_tokens=32, repeats=3)
    arguments = parser.parse_args()

    turnout.tune_process()
    device = find_device(arguments.device)
    arguments.dtype = arguments.dtype or ("bf16" if device.fastest_dtype == torch.bfloat16 else "fp32")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{device.name}, {arguments.dtype}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    rates = "Turnout, tokens/s | Transformers, tokens/s | Ratio"
    columns = f"Mode | {rates} | Same tokens" if arguments.generate else f"{rates} | Of `optimized` | First losses"
    print(f"| Family | {columns} |\n|" + " --- |" * 6)
    for family in arguments.families or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            peer = save_peer(family, Path(folder), arguments)
            if arguments.generate:
                compare_generation(family, f"{folder}/model", arguments)
            else:
                compare_steps(family, peer, Path(folder), arguments)


if __name__ == "__main__":
    main()
