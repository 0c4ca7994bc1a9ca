import pytest

from tests.support.commands import read_metrics
from turnout import UserError, train
from turnout_plugins.schedules import Anneal, Constant, Cosine, WarmupStableDecay


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Constant(warmup_steps=4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (Cosine(warmup_steps=2, final_fraction=0.2), [0.5, 1, 0.8, 0.4, 0.2]),
        (WarmupStableDecay(warmup_steps=2, decay_fraction=0.5), [0.5, 1, 1, 1, 0.75, 0.5, 0.25, 0]),
        (WarmupStableDecay(warmup_steps=2, decay_fraction=1), [0.5, 1, 0.5, 0]),
        (WarmupStableDecay(warmup_steps=0, decay_fraction=0), [1, 1]),
        (Cosine(warmup_steps=10), [0.1, 0.2]),
        (Constant(warmup_steps=0.4), [0.5, 1, 1, 1, 1]),
        (Anneal(start_step=2, start_fraction=0.8, final_fraction=0.2), [0.8, 0.8, 0.6, 0.4, 0.2]),
        (Anneal(shape="cosine"), [0.75, 0.25, 0]),
        (Anneal(shape="sqrt"), [0.5, 1 - 0.5**0.5, 1 - 0.75**0.5, 0]),
    ],
)
def test_each_steps_share_of_the_peak_rate(schedule, expected):
    steps = len(expected)
    assert [schedule.factor(step, steps) for step in range(1, steps + 1)] == pytest.approx(expected)


@pytest.mark.parametrize("kind", [Constant, Cosine, WarmupStableDecay])
@pytest.mark.parametrize(("steps", "peak"), [(1, 1), (50, 5), (1000, 100), (5000, 100)])
def test_the_default_warm_up_fits_the_run(kind, steps, peak):
    assert [kind().factor(step, steps) for step in range(1, peak + 1)] == [step / peak for step in range(1, peak + 1)]


def test_a_saved_run_keeps_the_warm_up_that_it_had(recipe):
    """Earlier versions recorded 100, which was their default."""
    train(recipe, "schedule.warmup_steps=100", "train.stop_at=3")
    run = train(recipe, "schedule.warmup_steps=auto").run_dir
    assert [line["lr"] for line in read_metrics(run)] == pytest.approx([3e-5 * step for step in range(1, 9)])


def test_a_warm_up_given_as_a_share_does_not_grow_when_the_run_is_extended(recipe):
    settings = "schedule={name: constant, warmup_steps: 0.25}", "optimizer.lr=1e-3"
    train(recipe, *settings, "train.tokens=1.5e3", "train.stop_at=3")
    lines = read_metrics(train(recipe, *settings, "train.steps=40", "train.stop_at=5").run_dir)
    assert [line["lr"] for line in lines] == pytest.approx([5e-4, 1e-3, 1e-3, 1e-3, 1e-3])


def test_a_budget_in_tokens_is_rounded_up_to_a_step_and_is_no_second_length(recipe):
    summary = train(recipe, "train.tokens=4e2")
    assert [line["tokens"] for line in read_metrics(summary.run_dir)] == [192, 384, 576] and summary.finished
    with pytest.raises(UserError, match=r"that is 3 steps, and train\.steps is 5"):
        train(recipe, "train.tokens=4e2", "train.steps=5")
