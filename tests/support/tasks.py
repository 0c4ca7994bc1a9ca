"""Local tasks for lm-evaluation-harness, one of each kind of request, in the words of the tests' corpus."""

import json
import random

import yaml

WORDS = ["the", "train", "takes", "a", "turnout", "onto", "another", "track", "and", "stops."]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "acc_mutual_info"}],
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{question}}",
        "doc_to_target": " {{choices[0]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "document": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{story}}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "bits_per_byte"}, {"metric": "word_perplexity"}],
    },
    "answer": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["k", "s "], "max_gen_toks": 9},
        "metric_list": [{"metric": "exact_match"}, {"metric": "chrf"}],
    },
}


def write_tasks(folder, documents=12):
    """Returns the folder. The group `both` has `choice` and `last_word`."""
    folder.mkdir(exist_ok=True)
    chance = random.Random(0)

    def text(least, most):
        return " ".join(chance.choices(WORDS, k=chance.randint(least, most)))

    rows = [
        {"question": text(1, 12), "choices": [text(1, 2) for _ in range(3)], "answer": n % 3, "story": text(2, 40)}
        for n in range(documents)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": files}
        (folder / f"{name}.yaml").write_text(
            yaml.safe_dump(source | {"test_split": "test", "fewshot_split": "test"} | task)
        )
    group = {"group": "both", "task": ["choice", "last_word"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder
