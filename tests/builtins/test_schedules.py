import pytest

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
