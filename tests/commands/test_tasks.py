import json
import random

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from typer.testing import CliRunner

import turnout
from tests.checkpoints.huggingface.peers import save_tokenizer, train_run
from tests.support.commands import read_metrics
from tests.support.models import LLAMA
from tests.support.tasks import TASKS, write_tasks
from turnout import UserError
from turnout.cli import application


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # The thousands of tasks that come with the harness take seconds to list.
        patch.setattr("lm_eval.tasks.TaskManager", lambda include_path, **_: TaskManager(None, include_path, False))
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
        patch.setattr("turnout.commands.tasks.suite._RESAMPLES", 3)
        yield write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("run"), "train.steps=30", "optimizer.lr=0.01", model={"seq_len": 48})


@pytest.mark.parametrize(("starts", "shots"), [(False, None), (True, 2)], ids=["gpt2 on bytes", "llama with examples"])
def test_scores_are_the_harnesss_own_on_the_export(tasks, run, tmp_path, starts, shots):
    if starts:
        save_tokenizer(tmp_path / "tokenizer", starts=True)
        sizes, data = LLAMA | {"seq_len": 64, "n_kv_heads": 1}, {"tokenizer": "tokenizer"}
        run = train_run(tmp_path, "train.steps=30", "optimizer.lr=0.01", model=sizes, data=data)
    turnout.export(run, tmp_path / "export")
    peer, manager = HFLM(str(tmp_path / "export"), device="cpu"), TaskManager(None, tasks, False)
    names = ["both", "document", "answer"]
    expected = lm_eval.simple_evaluate(peer, None, names, shots, task_manager=manager, bootstrap_iters=0)["results"]
    random.seed(5)
    found = turnout.evaluate_tasks(run, tasks=names, include_path=tasks, num_fewshot=shots).tasks
    assert random.random() == random.Random(5).random()
    assert found.keys() == {"both", *TASKS} and found["answer"]["chrf"] > 0
    for task, scores in found.items():
        wanted = {key[:-5]: x for key, x in expected[task].items() if key.endswith(",none") and "stderr" not in key}
        assert {key: scores[key] for key in scores if "stderr" not in key} == pytest.approx(wanted, rel=1e-4)


def test_the_command_takes_several_names_beside_overrides(tasks, run):
    arguments = ["eval", str(run), "--tasks", "choice", "last_*", "block=standard", "--include-path", str(tasks)]
    result = json.loads(CliRunner().invoke(application(), [*arguments, "--limit", "4", "--json"]).stdout)
    assert (result["step"], set(result["tasks"])) == (30, {"choice", "last_word"})
    scores = result["tasks"]["choice"]
    assert 4 * scores["acc"] in range(5)
    text = CliRunner().invoke(application(), [*arguments, "--limit", "4"]).stdout
    assert f"choice acc {scores['acc']:.4f} +/- {scores['acc_stderr']:.4f}" in " ".join(text.split())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("choise", {}, "no task called 'choise'. Did you mean 'choice'"),
        ("other", {"dataset_kwargs": {"data_files": "/missing.jsonl"}}, "Cannot load other.*missing.jsonl"),
        ("other", {"generation_kwargs": {"until": ["."], "num_beams": 4}}, "other generates with num_beams"),
        ("other", {"unsafe_code": True}, "runs code that the model writes"),
    ],
)
def test_a_task_that_cannot_be_run_is_refused(tasks, run, name, change, message):
    (tasks / "other.yaml").write_text(json.dumps({"include": "answer.yaml", "task": "other"} | change))
    with pytest.raises(UserError, match=message):
        turnout.evaluate_tasks(run, tasks=name, include_path=tasks)


def test_the_callback_logs_the_scores_of_the_checkpoint(tasks, tmp_path):
    options = {"tasks": "last_word", "include_path": tasks, "limit": 5}
    run = train_run(tmp_path, {"callbacks": {"name": "tasks", **options}})
    expected = turnout.evaluate_tasks(run, **options).tasks["last_word"]
    assert read_metrics(run)[-1]["tasks/last_word/perplexity"] == expected["perplexity"]
