"""Pruning never removes what cannot be made again, and never ends a run."""

import shutil

import numpy as np
import pytest

from tests.support.commands import read_metrics, with_schedule
from turnout import UserError, load_model, train
from turnout.checkpoints import finding
from turnout.checkpoints.format import list_checkpoints, step_of
from turnout.training.health import Health

JUMPS = """
from turnout_plugins.schedules import Constant

class Custom(Constant):
    def factor(self, step, steps):
        return 1.0 if step < {step} else 1000.0
"""


def steps(run):
    return [step_of(path) for path in list_checkpoints(run / "checkpoints")]


@pytest.mark.parametrize(("jump", "good"), [(23, 20), (20, 15)])
def test_the_last_checkpoint_before_a_divergence_stays_through_resumes(recipe, capsys, jump, good):
    """A jump at step 20 ruins that step's checkpoint, though the step's own loss is good."""
    settings = (
        *with_schedule(recipe.parent, JUMPS.format(step=jump)),
        "train.steps=50",
        "checkpoint={every: 5, keep: 1}",
    )
    train(recipe, *settings, "train.stop_at=26")
    summary = train(recipe, *settings)
    assert (steps(summary.run_dir)[0], steps(summary.run_dir)[-1], summary.diverged_after) == (good, 50, jump)
    assert f"the run has diverged after step {jump}" in (output := capsys.readouterr().out)
    assert f"step-{good:06d} is kept" in output
    with pytest.warns(UserWarning, match="has diverged"):
        train(recipe, *settings, quiet=True)


def follow(curve):
    health, told = Health(), False
    for step, loss in enumerate(curve, start=1):
        health.add(step, loss)
        told |= health.diverged
    return health, told


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.5])
def test_noise_and_single_spikes_are_no_divergence(noise):
    for seed in range(5):
        curve = 2 + 8 * np.exp(-np.arange(3000) / 100) + np.random.default_rng(seed).normal(0, noise, 3000)
        curve[[700, 1500, 1501]] = 30
        health, told = follow(curve)
        assert not told and not health.ends_badly


def test_a_slow_divergence_is_dated_from_where_the_loss_began_to_rise():
    health, _ = follow([*np.linspace(5, 2, 100), *np.linspace(2, 6, 400)])
    assert health.diverged and 100 < health.good_step < 140


def test_a_run_recovers_only_when_its_loss_is_back_at_its_best():
    curve = [*np.linspace(5, 3, 100), *[9] * 20, *[3.3] * 100]
    assert follow(curve)[0].good_through == 100
    assert follow([*curve, *[2.9] * 50])[0].good_through is None


def test_each_finished_model_stays_when_its_run_is_extended_and_the_jump_is_shown(recipe, capsys):
    for total in (8, 12, 20):
        run = train(recipe, f"train.steps={total}", "checkpoint={every: 3, keep: 1}").run_dir
    assert steps(run) == [8, 12, 20]
    rates = [line["lr"] for line in read_metrics(run)]
    assert f"jumps from {rates[7]:.3g} at step 8 to {rates[8]:.3g}" in capsys.readouterr().out


def test_a_checkpoint_is_not_pruned_while_it_is_being_read(recipe):
    settings = "checkpoint={every: 2, keep: 1}"
    run = train(recipe, settings, "train.stop_at=2").run_dir
    reading, _ = finding.newest_of_run(run)
    assert steps(train(recipe, settings, "train.stop_at=4").run_dir) == [2, 4]
    del reading
    model = load_model(run)  # It has all that it needs, and holds nothing.
    assert steps(train(recipe, settings).run_dir) == [8]
    assert model.shape.n_layers == 2


def test_a_reader_that_comes_too_late_for_one_checkpoint_takes_the_next(recipe, monkeypatch):
    run = train(recipe, "checkpoint={every: 2, keep: 1}", "train.stop_at=2").run_dir

    def list_and_lose_the_race(folder):
        monkeypatch.undo()
        listed = list_checkpoints(folder)
        train(recipe, "checkpoint={every: 2, keep: 1}")
        return listed

    monkeypatch.setattr(finding, "list_checkpoints", list_and_lose_the_race)
    saved, damaged = finding.newest_of_run(run)
    assert (saved.state.step, damaged) == (8, {})


def test_of_a_link_to_a_checkpoint_only_the_link_is_pruned(recipe):
    run = train(recipe, "checkpoint.every=2", "train.stop_at=4").run_dir
    old = run / "checkpoints/step-000002"
    old.symlink_to(old.rename(archive := recipe.with_name("archive")))
    assert steps(train(recipe, "checkpoint.every=2").run_dir) == [6, 8]
    assert finding.newest_of_run(archive)[0].state.step == 2


def test_a_checkpoint_that_cannot_be_removed_costs_a_warning(recipe, monkeypatch, capsys):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(shutil, "rmtree", refuse)
    assert train(recipe, "checkpoint.every=2").finished
    assert capsys.readouterr().out.count("step-000002: Permission denied") == 1


def test_milestones_are_saved_and_stay_when_a_later_launch_does_not_ask_for_them(recipe):
    train(recipe, "checkpoint={every: 2, keep: 1, keep_every: 3}", "train.steps=12", "train.stop_at=7")
    assert steps(train(recipe, "checkpoint={every: 2, keep: 1}", "train.steps=12").run_dir) == [3, 6, 12]


@pytest.mark.parametrize(("asked", "count"), [("true", 1), ("2", 2)])
def test_the_best_evaluated_steps_stay_through_a_resume(recipe, asked, count):
    """The run overfits three samples, so its best step is neither the first nor the last."""
    (recipe.parent / "few.txt").write_text("the train stops. " * 3)
    data = f"data={{train: {recipe.parent / 'few.txt'}, val: {recipe.parent / 'corpus.txt'}}}"
    settings = data, "eval={every: 3, max_tokens: 256}", "train.steps=30", "schedule=constant", "optimizer.lr=2e-2"
    settings += (f"checkpoint={{keep: 1, keep_best: {asked}}}",)
    train(recipe, *settings, "train.stop_at=20")
    run = train(recipe, *settings).run_dir
    best = [step for _, step in sorted((m["val_loss"], m["step"]) for m in read_metrics(run) if "val_loss" in m)]
    assert 3 < best[0] < 20 and steps(run) == sorted([*best[:count], 30])


def test_keeping_the_best_needs_validation_data(recipe):
    with pytest.raises(UserError, match=r"keep_best.*data\.val"):
        train(recipe, "checkpoint.keep_best=1")
