import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from turnout import RunError, UserError
from turnout.model.generation.sampling import Sampler


class Sweep:
    """Evenly spaced draws over all that `random.Random.random` can give, so that counts are probabilities."""

    def __init__(self, count):
        self.random = iter([index / (count - 1) * (1 - 2**-53) for index in range(count)]).__next__


@given(
    seed=st.integers(0, 999),
    temperature=st.floats(0.2, 3),
    top_k=st.none() | st.integers(1, 40),
    top_p=st.just(1.0) | st.floats(0.01, 1),
)
def test_draws_from_the_distribution_that_transformers_would(seed, temperature, top_k, top_p):
    logits = 2 * torch.randn(30, generator=torch.Generator().manual_seed(seed))
    logits[[0, 7, 29]] = -torch.inf
    scores = logits.double()[None]
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    expected = scores[0].softmax(0)

    sampler, sweep = Sampler(temperature, top_k, top_p), Sweep(100)
    counts = Counter(sampler.pick(logits, sweep) for _ in range(100))
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 100 - expected[token]) for token in range(30)) < 0.02


@pytest.mark.parametrize("sampler", [Sampler(0), Sampler(1e-300), Sampler(5, top_k=1), Sampler(5, top_p=1e-9)])
def test_each_limit_is_greedy(sampler):
    assert {sampler.pick(torch.tensor([-9.0, 4.0, 3.9]), random.Random(seed)) for seed in range(20)} == {1}


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 0}, {"top_p": 0}, {"top_p": 90}]
)
def test_refuses_values_that_mean_nothing(options):
    with pytest.raises(UserError, match=next(iter(options)).replace("_", "-")):
        Sampler(**options)


def test_a_broken_model_is_an_error_and_not_token_zero():
    with pytest.raises(RunError, match="not finite"):
        Sampler(0).pick(torch.tensor([1.0, torch.nan]), random.Random())
