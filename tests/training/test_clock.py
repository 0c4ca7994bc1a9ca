"""Saving and stopping by the clock, on a clock that the test moves."""

import os
from types import SimpleNamespace

import pytest

from tests.checkpoints.test_pruning import steps
from tests.support.commands import read_metrics, with_schedule
from tests.support.forked import forked
from turnout import train
from turnout.training import clock

SLOW_STEPS = """
import os, types
from turnout.training import clock
from turnout_plugins.schedules import Constant

now = [0.0]
clock.time = types.SimpleNamespace(monotonic=lambda: now[0])

class Custom(Constant):
    def factor(self, step, steps):
        now[0] += {seconds}
        return 1.0
"""


@pytest.fixture(autouse=True)
def real_clock_afterwards(monkeypatch):
    monkeypatch.setattr(clock, "time", SimpleNamespace(**vars(clock.time)))


def test_by_default_a_slow_run_saves_each_half_hour(recipe):
    slow = with_schedule(recipe.parent, SLOW_STEPS.format(seconds=601))
    assert steps(train(recipe, *slow, "train.steps=14", "checkpoint.keep=9").run_dir) == [4, 8, 12, 14]


def test_a_wish_comes_early_enough_for_slow_steps():
    settings = SimpleNamespace(train=SimpleNamespace(max_minutes=60), checkpoint=SimpleNamespace(minutes=30))
    watch = clock.Clock(settings, 0, lambda: False, elapsed=25 * 60)
    assert [watch.wishes(seconds) for seconds in (9000, 1, 650, 650, 750, 750)] == [0, 0, 0, 1, 1, 3]


def test_the_shortest_limit_still_lets_each_launch_make_progress(recipe):
    settings = "data.val_fraction=0.1", "eval.every=2", "train.steps=4", "train.micro_batch=2"
    launches = [train(recipe, *settings, "train.max_minutes=1e-9") for _ in range(5)]
    assert [summary.step for summary in launches] == [1, 2, 3, 4, 4]
    assert read_metrics(launches[0].run_dir) == read_metrics(train(recipe, *settings, f"run_dir={recipe}.run").run_dir)


def test_ranks_whose_clocks_differ_save_and_stop_together(recipe):
    skewed = with_schedule(recipe.parent, SLOW_STEPS.format(seconds='(61, 601)[int(os.environ["RANK"])]'))
    settings = "checkpoint={minutes: 2, keep: 9}", "train.steps=50", "train.max_minutes=70"
    with forked("train", recipe, *skewed, *settings, "--nproc=2", log=(log := recipe.with_name("log"))) as process:
        process.join()
    assert process.exitcode == os.EX_OK, log.read_text()
    assert steps(recipe.with_name("run")) == [3, 6, 8]
