import pytest

from tests.support.commands import read_metrics
from turnout import train
from turnout_plugins.schedules import Constant, Cosine, WarmupStableDecay


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Constant(warmup_steps=4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (Cosine(warmup_steps=2, final_fraction=0.2), [0.5, 1, 0.8, 0.4, 0.2]),
        (WarmupStableDecay(warmup_steps=2, decay_fraction=0.5), [0.5, 1, 1, 1, 0.75, 0.5, 0.25, 0]),
        (WarmupStableDecay(warmup_steps=2, decay_fraction=1), [0.5, 1, 0.5, 0]),
        (WarmupStableDecay(warmup_steps=0, decay_fraction=0), [1, 1]),
        (Cosine(warmup_steps=10), [0.1, 0.2]),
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
