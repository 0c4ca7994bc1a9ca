"""Fine-tuning on conversations beside TRL's SFTTrainer, in full and with LoRA. Each run has a process of its own.

    python -m benchmarks.chat speed shakespeare.txt [--dtype bf16] [--set KEY=VALUE ...]
    python -m benchmarks.chat loss shakespeare.txt

It needs trl, peft and datasets. Both tools train one epoch on the same conversations, with the loss on the assistant's
turns alone, and in neither does one conversation see another.

`speed` counts the conversations' tokens, not padding, after the first step. TRL takes 16 conversations a step, with
fused AdamW and no activation checkpointing, and the fastest of its modes is compared:

    padded    micro-batches of 4, padded to the longest
    grouped   the same, with conversations of like length together
    single    one conversation a pass, so no padding

`loss` gives both the same optimizer, learning rate and number of steps, on the model's first few layers.
"""

import argparse
import json
import math
import random
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

from tests.support.commands import TURNOUT
from turnout.api import DTYPE_NAMES, IGNORE
from turnout.base.hardware import find_device, peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ("padded", "grouped", "single")
RATES = {"full": 3e-4, "lora": 1e-3}
RANK, ALPHA, SEQ_LEN, ROWS = 16, 32, 1024, 4
FILL = 0.98
"""How full of tokens the rows are planned to be."""


@dataclass(frozen=True)
class Task:
    model: str
    train: list
    validation: list
    way: str
    dtype: str
    device: str
    seed: int = 17


def conversations(text, seed):
    """Consecutive speeches of a play, as one to four turns each of a user and an assistant, without end."""
    speeches = [speech.partition("\n")[2] for speech in text.split("\n\n")]
    speeches, draw = [speech for speech in speeches if 0 < len(speech.strip()) < 900], random.Random(seed)
    while True:
        first = draw.randrange(len(speeches) - 8)
        said = speeches[first : first + 2 * draw.randint(1, 4)]
        yield [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(said)]


def encode(tokenizer, messages):
    """The ids and labels that TRL gets, found without Turnout. A turn ends with the tokenizer's end token."""

    def ids(turns, **options):
        return tokenizer.apply_chat_template(turns, return_dict=False, **options)

    tokens = ids(messages)
    labels = [IGNORE] * len(tokens)
    for turn in range(1, len(messages), 2):
        start = len(ids(messages[:turn], add_generation_prompt=True))
        stop = tokens.index(tokenizer.eos_token_id, start) + 1
        labels[start:stop] = tokens[start:stop]
    return {"messages": messages, "input_ids": tokens, "labels": labels}


def encoded(tokenizer, text, seed):
    rows = (encode(tokenizer, messages) for messages in conversations(text, seed))
    return (row for row in rows if len(row["input_ids"]) <= SEQ_LEN)


def count_tokens(rows):
    return sum(len(row["input_ids"]) for row in rows)


def with_turnout(task, *overrides):
    with tempfile.TemporaryDirectory() as name:
        run = Path(name, "run")
        settings = [f"model.init_from={task.model}", f"run_dir={run}", f"seed={task.seed}", f"device={task.device}"]
        settings += [f"precision.dtype={task.dtype}", f"optimizer.lr={RATES[task.way]}", "train.epochs=1"]
        settings += [f"adapter={{name: lora, rank: {RANK}, alpha: {ALPHA}}}"] * (task.way == "lora")
        for key, rows in (("train", task.train), ("val", task.validation)):
            if rows:
                lines = (json.dumps({"messages": row["messages"]}) + "\n" for row in rows)
                Path(name, f"{key}.jsonl").write_text("".join(lines))
                settings.append(f"data.{key}={name}/{key}.jsonl")
        subprocess.run([*TURNOUT, "train", "base", *settings, *overrides], check=True, stdout=subprocess.DEVNULL)
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        peak = json.loads((run / "summary.json").read_text())["speed"]["peak_memory"]
    # Rows are shuffled, so a step has an equal share of the tokens.
    rate = count_tokens(task.train) * (1 - 1 / len(steps)) / sum(step["step_seconds"] for step in steps[1:])
    return {"rate": rate, "peak": peak, "steps": len(steps), "val_loss": steps[-1].get("val_loss")}


def with_trl(task, mode, batch, **settings):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_with_trl, task, mode, batch, settings).result()


def _with_trl(task, mode, batch, settings):
    import datasets
    import peft
    import trl

    device, marks = find_device(task.device), []
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()

    class Counting(trl.SFTTrainer):
        tokens = 0

        def training_step(self, model, inputs, *rest):
            self.tokens += int(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *rest)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if device.type == "cuda":
                torch.cuda.synchronize()
            marks.append((time.perf_counter(), trainer.tokens))

    micro = 1 if mode == "single" else 4
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=micro,
            gradient_accumulation_steps=batch // micro,
            train_sampling_strategy="group_by_length" if mode == "grouped" else "random",
            max_length=SEQ_LEN,
            learning_rate=RATES[task.way],
            optim="adamw_torch_fused",
            bf16=task.dtype == "bf16",
            use_cpu=device.type == "cpu",
            gradient_checkpointing=False,
            seed=task.seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        adapter = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        trainer = Counting(
            transformers.AutoModelForCausalLM.from_pretrained(task.model, dtype=torch.float32),
            config,
            train_dataset=datasets.Dataset.from_list(task.train).remove_columns("messages"),
            peft_config=adapter if task.way == "lora" else None,
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    (began, skipped), (ended, total) = marks[0], marks[-1]
    result = {"rate": (total - skipped) / (ended - began), "peak": peak_memory(device), "steps": len(marks)}
    return result | {"val_loss": validation_loss(trainer.model, task.validation)}


@torch.no_grad()
def validation_loss(model, rows):
    """The mean over all labelled tokens, with each conversation run alone."""
    total = count = 0
    for row in rows:
        ids, labels = (torch.tensor(row[key], device=model.device) for key in ("input_ids", "labels"))
        logits = model.eval()(ids[None]).logits[0].float()
        total += torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum").item()
        count += int((labels[1:] != IGNORE).sum())
    return total / count if count else None


def compare_speed(task, rows, arguments):
    # As many conversations as fill the steps, so that the last one is not half empty.
    train = []
    while count_tokens([*train, row := next(rows)]) <= FILL * arguments.steps * ROWS * SEQ_LEN:
        train.append(row)
    print(f"{len(train)} conversations, {count_tokens(train):,} tokens\n")
    print("| Way | Tool | Tokens/s | Peak GiB | Speed | Memory |\n|" + " --- |" * 6)
    for way in arguments.ways:
        task = replace(task, train=train, way=way)
        results = {f"TRL, {mode}": with_trl(task, mode, 16) for mode in arguments.modes}
        best = max(results.values(), key=lambda result: result["rate"])
        sizes = f"model.seq_len={SEQ_LEN}", f"train.global_batch={ROWS}"
        results["Turnout"] = with_turnout(task, *sizes)
        if arguments.set:
            results[f"Turnout, {' '.join(arguments.set)}"] = with_turnout(task, *sizes, *arguments.set)
        for tool, found in results.items():
            ratios = f"{found['rate'] / best['rate']:.2f}x | {found['peak'] / best['peak']:.0%}"
            print(f"| {way} | {tool} | {found['rate']:,.0f} | {found['peak'] / 2**30:.2f} | {ratios} |", flush=True)


def compare_loss(task, rows, held_out, arguments):
    batch, warmup = 4, math.ceil(arguments.steps / 10)
    train = list(islice(rows, batch * arguments.steps))
    task = replace(task, train=train, validation=list(islice(held_out, 24)))
    # One row holds as many tokens as a step of TRL's, so that both take about as many steps.
    length = max(count_tokens(train) / arguments.steps / FILL, *(len(row["input_ids"]) for row in train))
    ours = [f"model.seq_len={math.ceil(length)}", "train.global_batch=1", *arguments.set]
    ours += [
        "optimizer={betas: [0.9, 0.999], weight_decay: 0}",
        f"schedule={{warmup_steps: {warmup}, final_fraction: 0}}",
    ]
    before = validation_loss(
        transformers.AutoModelForCausalLM.from_pretrained(task.model, dtype="float32"), task.validation
    )
    print(f"{len(train)} conversations. The validation loss starts at {before:.3f}.\n")
    print("| Way | Seed | Turnout | Steps | TRL | Steps |\n|" + " --- |" * 6)
    for way in arguments.ways:
        for seed in range(17, 17 + arguments.seeds):
            task = replace(task, way=way, seed=seed)
            results = [with_turnout(task, *ours)]
            if arguments.modes:
                results.append(with_trl(task, "single", batch, lr_scheduler_type="cosine", warmup_steps=warmup))
            cells = " | ".join(f"{result['val_loss']:.3f} | {result['steps']}" for result in results)
            print(f"| {way} | {seed} | {cells} |", flush=True)


def truncated(name, layers, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=layers)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("speed", "loss"))
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, as in karpathy/char-rnn")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--layers", type=int, help="keep only the first of them; by default all, or 3 for `loss`")
    parser.add_argument("--steps", type=int, help="by default 3, or 32 for `loss`")
    parser.add_argument("--ways", nargs="+", choices=list(RATES), default=list(RATES))
    parser.add_argument("--modes", nargs="*", choices=MODES, default=MODES, help="of TRL; none leaves it out of `loss`")
    parser.add_argument("--seeds", type=int, default=1, help="for `loss`")
    parser.add_argument("--dtype", choices=("bf16", "fp32"), help="for both; by default, the hardware's fastest")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for Turnout")
    arguments = parser.parse_args()
    arguments.steps = arguments.steps or {"speed": 3, "loss": 32}[arguments.job]
    layers = arguments.layers or {"speed": None, "loss": 3}[arguments.job]

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = find_device("auto")
    dtype = arguments.dtype or DTYPE_NAMES[device.fastest_dtype]
    print(f"{device.name}, {torch.get_num_threads()} threads, {dtype}, torch {torch.__version__}")
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(arguments.model), arguments.text.read_text()
    cut = text.index("\n\n", len(text) * 9 // 10)
    with tempfile.TemporaryDirectory() as folder:
        model = truncated(arguments.model, layers, folder) if layers else arguments.model
        task, rows = Task(model, [], [], "full", dtype, device.type), encoded(tokenizer, text[:cut], seed=0)
        if arguments.job == "speed":
            compare_speed(task, rows, arguments)
        else:
            compare_loss(task, rows, encoded(tokenizer, text[cut:], seed=1), arguments)


if __name__ == "__main__":
    main()
