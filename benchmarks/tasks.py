"""Tasks of lm-evaluation-harness: Turnout beside the harness's own Transformers back end, on the same model.

    python benchmarks/tasks.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--scale 1] [--batch-sizes 1 8]

No data set is downloaded. The tasks are local, made of words from Python's documentation, and have about the lengths
and the structure of the published ones that they are named after. Transformers is credited with its best batch size for
each task. Both times leave out loading the model, and include the harness's own work.
"""

import argparse
import json
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import datasets
import lm_eval
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import turnout
from turnout.api import TaskSuite

WORDS = re.findall(r"\b[a-z]+\b", " ".join(topics.values()))


class Task(NamedTuple):
    documents: int
    question_words: int
    choices: int
    choice_words: int
    config: dict


def choice(**more):
    fields = {"doc_to_choice": "choices", "doc_to_target": "answer", "metric_list": [{"metric": "acc"}]}
    return {"output_type": "multiple_choice", **fields, **more}


def single(kind, metric, **more):
    return {"output_type": kind, "doc_to_target": " {{choices[0]}}", "metric_list": [{"metric": metric}], **more}


TASKS = {
    "hellaswag": Task(6, 48, 4, 28, choice()),
    "arc": Task(10, 26, 4, 6, choice()),
    "arc_5_shot": Task(2, 26, 4, 6, choice(num_fewshot=5)),
    "mmlu_5_shot": Task(5, 70, 4, 1, choice(num_fewshot=5, fewshot_config={"sampler": "first_n"})),
    "lambada": Task(16, 75, 1, 1, single("loglikelihood", "perplexity")),
    "wikitext": Task(1, 1, 1, 1000, single("loglikelihood_rolling", "bits_per_byte")),
    "generation": Task(
        8, 40, 1, 20, single("generate_until", "chrf", generation_kwargs={"until": ["\n\n"], "max_gen_toks": 24})
    ),
}


def write_task(folder, name, task, scale):
    chance = random.Random(name)

    def text(words):
        start = chance.randrange(len(WORDS) - 2 * words)
        return " ".join(WORDS[start : start + max(1, round(words * chance.uniform(0.6, 1.4)))])

    def rows(count):
        for _ in range(count):
            choices = [text(task.choice_words) for _ in range(task.choices)]
            yield json.dumps({"question": text(task.question_words), "choices": choices, "answer": 0}) + "\n"

    counts = {"test": max(1, round(scale * task.documents)), "train": 50}
    files = {split: str(folder / f"{name}-{split}.jsonl") for split in counts}
    for split, count in counts.items():
        Path(files[split]).write_text("".join(rows(count)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
    common = {"task": name, "test_split": "test", "fewshot_split": "train", "doc_to_text": "{{question}}"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | source | task.config))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each task's number of documents")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8], help="to try for Transformers")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time on one thread")
    arguments = parser.parse_args()
    turnout.tune_process()  # Transformers gains from it too.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    torch.set_num_threads(1 if arguments.cpu_time else torch.get_num_threads())
    ours = turnout.load_model(arguments.model, f"device={arguments.device}", f"precision.dtype={arguments.dtype}")
    peer = HFLM(arguments.model, device=arguments.device, dtype=turnout.api.DTYPES[arguments.dtype])
    ours.score([(list(range(50)), [1])])
    peer.model(torch.arange(50, device=peer.device)[None])

    def timed(function, *given):
        began, scores = clock(), function(*given)
        return clock() - began, scores

    def with_transformers(folder, name, batch_size):
        peer.batch_size_per_gpu = batch_size
        loaded = TaskManager(include_path=folder, include_defaults=False).load([name])
        loaded["tasks"][name].set_fewshot_seed(1234)
        results = lm_eval.evaluate(peer, loaded, bootstrap_iters=0, log_samples=False)["results"][name]
        return results[f"{TASKS[name].config['metric_list'][0]['metric']},none"]

    def with_turnout(folder, name):
        return next(iter(TaskSuite([name], folder).score(ours, stderr=False)[name].values()))

    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.tasks:
            write_task(folder := Path(temporary), name, TASKS[name], arguments.scale)
            TaskSuite([name], folder).load()  # So that neither side pays for converting the data.
            tries = [(*timed(with_transformers, folder, name, size), size) for size in arguments.batch_sizes]
            rows.append((name, *min(tries), *timed(with_turnout, folder, name)))
    print(f"{arguments.model}, {arguments.dtype}, torch {torch.__version__}, lm-eval {lm_eval.__version__}\n")
    print("| Like | Transformers | Its batch | Turnout | Speed-up | Scores |\n|" + " --- |" * 6)
    for name, theirs, expected, size, own, found in rows:
        print(f"| {name} | {theirs:.2f} s | {size} | {own:.2f} s | {theirs / own:.2f} | {expected:.5g}, {found:.5g} |")
    print(f"| geometric mean | | | | {statistics.geometric_mean(row[1] / row[4] for row in rows):.2f} | |")


if __name__ == "__main__":
    main()
