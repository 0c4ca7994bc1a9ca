"""Preparing conversations, beside what TRL's SFTTrainer does before its first step.

    python -m benchmarks.chat_preparation shakespeare.txt [--count 100000]

Turnout's time is the whole command's, and includes finding the assistant's turns. TRL's leaves out its imports and
the model, and it finds no turns, since this template does not mark them. It gets a process for each core.
"""

import argparse
import os
import subprocess
import tempfile
import time
from itertools import islice
from pathlib import Path

import datasets
import transformers
import trl

from benchmarks.chat import MODEL, conversations
from tests.support.chats import write_chats
from tests.support.commands import TURNOUT


def with_turnout(file):
    began = time.perf_counter()
    command = [*TURNOUT, "prepare", file, "--tokenizer", MODEL, "--out", file.with_suffix("")]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def with_trl(file):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = trl.SFTConfig(file.parent, dataset_num_proc=os.cpu_count(), use_cpu=True, bf16=False, report_to="none")
    began = time.perf_counter()
    rows = datasets.load_dataset("json", data_files=str(file), split="train", cache_dir=file.parent / "cache")
    trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, as in karpathy/char-rnn")
    parser.add_argument("--count", type=int, default=100_000)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    transformers.AutoTokenizer.from_pretrained(MODEL)  # No download is timed.
    with tempfile.TemporaryDirectory() as folder:
        for count in (arguments.count // 10, arguments.count):
            chats = islice(conversations(arguments.text.read_text(), seed=0), count)
            file = write_chats(Path(folder, f"{count}.jsonl"), chats)
            print(f"{count:,} conversations, Turnout: {with_turnout(file):.1f} s", flush=True)
        print(f"{count:,} conversations, TRL: {with_trl(file):.1f} s")


if __name__ == "__main__":
    main()
