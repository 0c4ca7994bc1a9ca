import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.models import local_model, small_shape
from turnout import UserError
from turnout.api import BlockBuilder, Normal, Weight, dropout_mask, fold
from turnout.model.initial import initialize
from turnout.model.random import sample_keys


def drawn(shape, offset=None, shard=None, name="w", seed=0):
    weight = Weight(name, shape, torch.empty(shard or shape), offset or (0,) * len(shape))
    initialize(weight, Normal(std=1), seed)
    return weight


@given(st.integers(0, 2**32 - 1), st.integers(0, 2**62))
def test_integers_arrays_and_tensors_give_the_same_bits(key, counter):
    assert fold(key, counter) == fold(key, np.array([counter]))[0] == fold(key, torch.tensor(counter)).item() < 2**32


@given(st.data())
def test_any_box_of_a_weight_is_that_part_of_the_whole(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), max_size=3)))
    offset = tuple(data.draw(st.integers(0, size)) for size in shape)
    shard = tuple(data.draw(st.integers(0, size - start)) for size, start in zip(shape, offset, strict=True))
    weight = drawn(shape, offset, shard)
    assert torch.equal(weight.values, weight.part(drawn(shape).values))


def test_weights_are_normal_and_independent():
    values = drawn((512, 512)).values
    assert [values.mean(), values.std(), values.pow(4).mean()] == pytest.approx([0, 1, 3], abs=0.03)
    # A matrix of independent normals has its largest singular value at twice the root of its size.
    assert torch.linalg.matrix_norm(values, 2) == pytest.approx(2 * 512**0.5, rel=0.02)
    for other in (drawn((512, 512), name="v"), drawn((512, 512), seed=1), drawn((512, 512), seed=2**32)):
        assert abs((values * other.values).mean()) < 0.01


def test_dropout_keeps_its_share_and_differs_by_sample_site_and_position():
    keys, positions = torch.from_numpy(sample_keys(0, np.array([0, 1, 2**32]))), torch.arange(128).repeat(3, 1)
    kept, elsewhere = (dropout_mask(keys, positions, site, 256, 0.25).float() for site in (1, 2))
    assert kept.mean() == pytest.approx(0.75, abs=0.005)
    pairs = [(kept, elsewhere), (kept[0], kept[1]), (kept[0], kept[2]), (kept[:, 1:], kept[:, :-1])]
    for a, b in [*pairs, (kept[..., 1:], kept[..., :-1])]:
        assert (a * b).mean() == pytest.approx(0.75**2, abs=0.01)


def test_a_parameter_with_no_stated_start_is_refused_rather_than_guessed():
    class Scaled(BlockBuilder):
        def build(self, shape, layer, attention):
            return nn.ParameterDict({"gain": nn.Parameter(torch.full((4,), 0.1))})

    with pytest.raises(UserError, match=r"blocks\.0\.gain"):
        local_model(small_shape(), Scaled())
