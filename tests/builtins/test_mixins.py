import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from turnout.api import Precision
from turnout_plugins.mixins import FP16


def scales(overflows, **options):
    """The scale that each step runs with, and that which the next would."""
    mixin, used = FP16(**options).build(Precision(torch.float16)), []
    for overflow in overflows:
        used.append(mixin.get_grad_div_scale())
        assert mixin.should_skip_step(torch.tensor(math.inf if overflow else 1.0)) == bool(overflow)
        assert mixin.get_grad_div_scale() == used[-1]
        mixin.pre_zero_grad()
    return [*used, mixin.get_grad_div_scale()]


@pytest.mark.parametrize(
    ("overflows", "expected"),
    [
        ([1, 1, 1], [8, 8, 4, 2]),
        ([1, 0, 1, 0, 1], [8, 8, 8, 4, 4, 2]),
        ([0, 0, 0, 0], [8, 8, 8, 16, 16]),
        ([0, 0, 1, 0, 0, 0], [8, 8, 8, 8, 8, 8, 16]),
        ([1, 0, 0, 0, 1, 1], [8, 8, 8, 8, 16, 16, 8]),
        ([1] * 6, [8, 8, 4, 2, 1, 1, 1]),
        ([0] * 9, [8, 8, 8, 16, 16, 16, 32, 32, 32, 32]),
    ],
)
def test_the_scale_step_by_step(overflows, expected):
    assert scales(overflows, initial_scale=8, growth_interval=3, max_scale=32) == expected


@given(st.lists(st.booleans(), max_size=40), st.integers(1, 5))
def test_without_hysteresis_the_scale_follows_pytorchs_own(overflows, interval):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**50, growth_interval=interval)
    weight = torch.nn.Parameter(torch.ones(()))
    optimizer, expected = torch.optim.SGD([weight], lr=0), [scaler.get_scale()]
    for overflow in overflows:
        optimizer.zero_grad()
        scaler.scale(weight * (math.inf if overflow else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        expected.append(scaler.get_scale())
    assert (
        scales(overflows, initial_scale=2.0**50, max_scale=2.0**100, growth_interval=interval, hysteresis=1) == expected
    )
