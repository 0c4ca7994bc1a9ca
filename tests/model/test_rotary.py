"""Rotary frequencies against Transformers' own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.models import small_shape
from turnout.model import rotary

OPTIONS = {
    "linear": st.just({}),
    "llama3": st.fixed_dictionaries({"low_freq_factor": st.floats(0.5, 2), "high_freq_factor": st.floats(3, 8)}),
    "yarn": st.fixed_dictionaries(
        {}, optional={"beta_fast": st.floats(8, 64), "attention_factor": st.floats(0.5, 2), "truncate": st.booleans()}
    ),
}


@pytest.mark.parametrize("kind", OPTIONS)
@given(data=st.data(), factor=st.floats(1, 32), length=st.integers(8, 8192), fraction=st.sampled_from([0.25, 1.0]))
def test_each_scaling_gives_the_frequencies_of_transformers(kind, data, factor, length, fraction):
    options = data.draw(OPTIONS[kind]) | {"factor": factor}
    ours, theirs = (
        {} if kind == "linear" else {key: length} for key in ("original_length", "original_max_position_embeddings")
    )
    parameters = {"rope_type": kind, "rope_theta": 5e5, "partial_rotary_factor": fraction, **options, **theirs}
    config = LlamaConfig(head_dim=64, max_position_embeddings=int(factor * length) + 1, rope_parameters=parameters)
    expected, magnitude = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    shape = small_shape(
        head_dim=64, rope_theta=5e5, rope_fraction=fraction, rope_scaling={"type": kind, **options, **ours}
    )
    torch.testing.assert_close(rotary.frequencies(shape), expected, rtol=5e-6, atol=0)
    assert rotary.magnitude(shape) == pytest.approx(magnitude)
