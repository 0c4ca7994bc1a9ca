import pytest
import torch

from turnout.base.hardware import GPUS
from turnout_plugins.precision import Custom, Default, Full, Pure

WIDE, NARROW = torch.float32, torch.bfloat16


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (Full(), (WIDE, WIDE, WIDE, WIDE)),
        (Default(), (NARROW, WIDE, NARROW, WIDE)),
        (Pure(), (NARROW, NARROW, NARROW, NARROW)),
        (Custom(reduce_dtype="bf16"), (WIDE, NARROW, WIDE, WIDE)),
    ],
)
def test_what_each_policy_keeps_wide(policy, expected):
    precision = policy.build(GPUS["h100"])
    assert precision.compute == NARROW
    assert (precision.parameter, precision.reduction, precision.buffer, precision.residual) == expected


def test_older_gpus_get_fp16_and_need_loss_scaling():
    precision = Default().build(GPUS["v100"])
    assert (precision.compute, precision.needs_loss_scaling) == (torch.float16, True)
