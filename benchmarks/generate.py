"""Tokens per second of Turnout's generation and of Transformers', on the same model, dtype, device and prompt.

    python benchmarks/generate.py [MODEL...] [--dtype fp32] [--device cpu] [--tokens 128] [--prompt-tokens 32]

MODEL is a Hugging Face model's name or folder. The two take turns after a warm-up of three tokens. Each time
includes reading the prompt, and the median is reported.
"""

import argparse
import random
import statistics
import tempfile
import time

import torch
import transformers

import turnout
from turnout.api import DTYPES

MODES = {"greedy": {"temperature": 0}, "top-p": {"temperature": 0.8, "top_p": 0.95}}
CONFIGS = {
    "openai-community/gpt2": transformers.GPT2Config(),
    "HuggingFaceTB/SmolLM2-135M": transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
}
"""The usual models, and their shapes for a machine that cannot download them."""


def compare(name, reference, arguments):
    count, device = arguments.tokens, arguments.device
    ours = turnout.load_model(reference, f"device={device}", f"precision.dtype={arguments.dtype}")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(reference, dtype=DTYPES[arguments.dtype]).to(device)
    theirs.generation_config.eos_token_id = None
    ids = random.Random(0).choices(range(ours.shape.vocab_size), k=arguments.prompt_tokens)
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
    parser.add_argument("models", nargs="*", default=list(CONFIGS))
    parser.add_argument("--random-weights", action="store_true", help="in the usual models' shapes, with no download")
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
        with tempfile.TemporaryDirectory() as folder:
            if arguments.random_weights:
                with torch.device(arguments.device):
                    transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).save_pretrained(folder)
            compare(name, folder if arguments.random_weights else name, arguments)


if __name__ == "__main__":
    main()
