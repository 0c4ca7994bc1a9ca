"""Tokens per second of Turnout's generation and of Transformers', on the same model, dtype, device and prompt.

    python benchmarks/generate.py [MODEL...] [--dtype fp32] [--device cpu] [--tokens 128] [--prompt-tokens 32]

MODEL is a Hugging Face model's name or folder. The two take turns, and each time includes reading the prompt.
"""

import argparse
import statistics
import time

import torch
import transformers

import turnout
from turnout.api import DTYPES

MODES = {"greedy": {"temperature": 0}, "top-p": {"temperature": 0.8, "top_p": 0.95}}
PROMPT = "A railway turnout lets a train pass from one track to another. Its movable rails are called points, and "


def compare(name, arguments):
    count, device = arguments.tokens, arguments.device
    ours = turnout.load_model(name, f"device={device}", f"precision.dtype={arguments.dtype}")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[arguments.dtype]).to(device)
    theirs.generation_config.eos_token_id = None
    ids = ours.tokenizer.encode(PROMPT * arguments.prompt_tokens)[: arguments.prompt_tokens]
    batch = torch.tensor([ids], device=device)

    def run_ours(options, count):
        return list(ours.sample(ids, max_tokens=count, **options))

    @torch.inference_mode()
    def run_theirs(options, count):
        options = {"do_sample": True, "top_k": 0, **options} if options["temperature"] else {"do_sample": False}
        made = theirs.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=count, **options)
        return made[0, len(ids) :].tolist()

    for mode in arguments.modes:
        rates, outputs = {run_ours: [], run_theirs: []}, {}
        for run in rates:
            run(MODES[mode], 3)
        for _ in range(arguments.repeats):
            for run, found in rates.items():
                started = time.perf_counter()
                outputs[run] = run(MODES[mode], count)
                found.append(count / (time.perf_counter() - started))
                assert len(outputs[run]) == count
        fast, slow = map(statistics.median, rates.values())
        same = ("yes" if outputs[run_ours] == outputs[run_theirs] else "no") if mode == "greedy" else ""
        print(f"| {name} | {mode} | {fast:,.1f} | {slow:,.1f} | {fast / slow:.2f} | {same} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--modes", choices=MODES, nargs="+", default=list(MODES))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    turnout.tune_process()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {torch.get_num_threads()} threads")
    print("| Model | Mode | Turnout, tokens/s | Transformers, tokens/s | Ratio | Same tokens |\n|" + " --- |" * 6)
    for name in arguments.models:
        compare(name, arguments)


if __name__ == "__main__":
    main()
