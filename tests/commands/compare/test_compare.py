"""Comparisons that train, in real processes."""

import json
import signal

import pytest

from tests.support.commands import losses, read_metrics, turnout, write_corpus, write_recipe
from tests.support.processes import started, steps_logged, wait_until
from turnout import UserError, compare, compare_runs, train

PLUGIN = """
import os, time
from pathlib import Path
from turnout import Component, hookimpl
from turnout.api import Schedule

class Moody(Schedule):
    mood: str = "calm"

    def factor(self, step, steps):
        if self.mood == "cross" and step == 2:
            raise RuntimeError("out of temper")
        if self.mood == "slow" and "DAWDLE" in os.environ and step > 2:
            time.sleep(1)
        return 1.0

@hookimpl
def turnout_schedule():
    yield Component("moody", "Constant, when it works", Moody)
"""


def test_an_interrupted_comparison_resumes_and_a_failure_stops_no_other_variant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # As in the forked command that resumes.
    (tmp_path / "moody.py").write_text(PLUGIN)
    recipe = write_recipe(tmp_path, plugins=["moody.py"], schedule="moody", train={"steps": 40})
    out, vary = tmp_path / "out", "schedule.mood=calm,slow,cross"
    with monkeypatch.context() as patch:
        patch.setenv("DAWDLE", "1")
        with started("compare", recipe, "--vary", vary, "--out", out) as process:
            wait_until(lambda: any(steps_logged(run) > 1 for run in out.glob("runs/slow-*")))
            process.send_signal(signal.SIGINT)
            assert "same command resumes" in process.communicate()[0] and process.returncode == 130
    (calm,), (slow,) = out.glob("runs/calm-*"), out.glob("runs/slow-*")
    before = [(run / "metrics.jsonl").read_text() for run in (calm, slow)]
    assert steps_logged(slow) < 40 and not (out / "report.html").exists()

    printed = turnout("compare", recipe, "--vary", vary, "--out", out, status=1).stdout
    assert "calm: finished earlier" in printed and "slow: resumed at step" in printed and "out of temper" in printed
    assert (calm / "metrics.jsonl").read_text() == before[0]
    assert (slow / "metrics.jsonl").read_text().startswith(before[1])
    first, second, third = json.loads((out / "report.json").read_text())["variants"]
    assert read_metrics(calm) == read_metrics(slow) and second["figures"]["max_loss_gap"] == 0
    assert first["figures"]["loss"] == pytest.approx(train(recipe, quiet=True).loss, rel=1e-5)
    assert (third["status"], third["figures"]) == ("failed", None)
    assert "out of temper" in (out / "report.html").read_text()


def test_a_variant_resumes_on_another_node_count_and_a_refused_one_is_known_at_once(recipe, capsys):
    out = recipe.parent / "out"
    comparison = compare(recipe, vary=["nodes=1:5,1:2"], out=out)
    refused, resumed = comparison.variants
    assert "do not divide among 5" in capsys.readouterr().out.splitlines()[0]
    assert (refused.status, refused.run_dirs, comparison.baseline) == ("refused", [], "nodes=1:2")
    (run,) = out.glob("runs/*")
    saved = [json.loads(state.read_text()) for state in sorted(run.glob("checkpoints/*/state.json"))]
    assert [(state["step"], state["recipe"]["resolved"]["hardware"]["nodes"]) for state in saved] == [(4, 1), (8, 2)]
    assert losses(run) == pytest.approx(losses(train(recipe, quiet=True).run_dir), rel=1e-5)
    assert resumed.figures.peak_memory > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": ["block=standard,optimised"]}, "optimized"),
        ({"vary": ["blok=standard,optimized"]}, "block"),
        ({"vary": ["block=standard,optimized"], "nproc": 5}, "do not divide"),
        ({"vary": ["seed=1,2"], "seeds": 2}, "Leave one out"),
        ({}, "nothing to compare"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(recipe, options, message):
    with pytest.raises(UserError, match=message):
        compare(recipe, out=recipe.parent / "out", **options)
    assert not (recipe.parent / "out").exists()


def test_runs_that_name_the_same_paths_are_told_apart_by_their_content(tmp_path):
    recipe = write_recipe(tmp_path, data={"val": "held.txt"}, train={"steps": 2})
    for name, (trained, held) in {"a": (0, 1), "same": (0, 1), "text": (2, 1), "held": (0, 2)}.items():
        write_corpus(tmp_path / "corpus.txt", seed=trained)
        write_corpus(tmp_path / "held.txt", 50, seed=held)
        if name == "same":
            train(recipe, f"run_dir={tmp_path / name}", "train.stop_at=1", quiet=True)
        train(recipe, f"run_dir={tmp_path / name}", quiet=True)
    runs = [tmp_path / name for name in ("a", "same", "text", "held")]
    notes = compare_runs(*runs, out=tmp_path / "out", quiet=True).notes
    assert [note.partition(",")[0] for note in notes if "data" in note] == [
        "text and a had different training data",
        "held and a had different validation data",
    ]
