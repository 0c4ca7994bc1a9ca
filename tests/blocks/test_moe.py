"""The `moe` block and its terms, against their formulas in float64."""

from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

from tests.support.experts import Hashed, plain_mixture
from tests.support.models import FLOAT64, LLAMA, local_model, random_batch, relative_error, small_shape
from turnout.api import IGNORE, Mixin, Objective, Precision, UserError
from turnout.model.cost import ModelCost
from turnout.model.tallies import Tallies
from turnout.testing.fixtures import noise, scramble
from turnout_plugins.blocks.moe import Moe
from turnout_plugins.blocks.optimized import Optimized

VARIANTS = {
    "softmax": ({}, Moe(experts=5, d_expert=13, renormalize=False)),
    "sigmoid": (LLAMA, Moe(experts=7, active=3, shared=2, scoring="sigmoid")),
    "one, by a bias": (LLAMA, Moe(experts=3, active=1, balance="bias")),
}


def padded_batch(shape):
    batch = random_batch(shape)
    batch.labels[0, 5:] = batch.labels[1] = IGNORE
    return batch


@pytest.mark.parametrize("kernels", ["reference", "native"])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_mixture_and_its_terms_follow_their_formulas(name, kernels):
    (changes, block), names = VARIANTS[name], ("up", "gate", "down")
    shape = small_shape(**changes)
    models = (
        local_model(shape, block.model_copy(update={"kernels": kernels})),
        local_model(shape, block, precision=FLOAT64),
    )
    for model in models:
        scramble(model.weights)
        model.refresh()
    (ours, exact), batch = (model.model.blocks["1"].mlp for model in models), padded_batch(shape)
    x, wide = noise(3, 16, 32).requires_grad_(), noise(3, 16, 32).double().requires_grad_()
    mixed, losses, figures = ours(x, models[0].model.context(batch))

    logits, real = wide @ exact.router.weight.T, batch.labels != IGNORE
    scores = logits.softmax(-1) if block.scoring == "softmax" else logits.sigmoid()
    chosen = (scores + (exact.router.balancing_bias if block.balance == "bias" else 0)).topk(block.active).indices
    weights = scores.gather(-1, chosen)
    weights = weights / weights.sum(-1, keepdim=True) if name == "sigmoid" else weights
    matrices = [getattr(getattr(exact.experts, part), "weight", None) for part in names]
    expected = plain_mixture(*(each.flatten(0, 1) for each in (wide, chosen, weights)), *matrices).view(x.shape)
    expected = expected + exact.shared(wide) if block.shared else expected
    counts = torch.stack(
        [row[keep].flatten().bincount(minlength=block.experts) for row, keep in zip(chosen, real, strict=True)]
    )
    terms = {"router_z_loss": 0.001 / 2 * logits.logsumexp(-1) ** 2}
    if block.balance == "loss":
        fractions = (counts / (block.active * real.sum(1, keepdim=True))).nan_to_num()
        terms["balance_loss"] = 0.01 / 2 * block.experts * (scores * fractions[:, None]).sum(-1) / scores.sum(-1)

    assert figures["load"].amount.equal(counts.sum(0))
    assert losses.keys() == terms.keys()
    assert max(map(relative_error, (mixed, *(losses[key] for key in terms)), (expected, *terms.values()))) < 1e-5
    for out, named in ((mixed, losses), (expected, terms)):
        ((out * noise(3, 16, 32, seed=1)).sum() + 1000 * sum(named.values()).sum()).backward()
    for found, wanted in zip((x, *ours.parameters()), (wide, *exact.parameters()), strict=True):
        assert not wanted.requires_grad or relative_error(found.grad, wanted.grad) < 1e-5


def train(model, batch):
    return model.forward_backward([batch], Objective(Mixin(torch.float32), (batch.labels != IGNORE).sum().float()))


def test_padding_counts_for_nothing():
    shape, seen = small_shape(), []
    for other in (0, 1):
        model, batch = local_model(shape, Moe(balance_weight=1)), padded_batch(shape)
        _, grads = train(model, replace(batch, tokens=batch.tokens.masked_fill(batch.labels == IGNORE, other)))
        figures = Tallies(model.model, model.weights).close(torch.tensor(False))
        seen.append(
            torch.cat([each.flatten() for each in (*grads, *model.model.terms.take().values(), *figures.values())])
        )
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("skipped", [False, True])
def test_the_bias_moves_against_the_load_of_a_step_that_was_taken(skipped):
    model = local_model(small_shape(), Moe(experts=4, balance="bias", bias_rate=0.5))
    first, second = (block.mlp.router for block in model.model.blocks.values())
    first.tally += torch.tensor([7, 0, 3, 2])
    second.tally += torch.tensor([6, 6, 0, 0])
    figures = Tallies(model.model, model.weights).close(torch.tensor(skipped))
    assert figures == {"busiest_expert": torch.tensor(7 / 12), "idle_experts": 3}
    assert first.balancing_bias.tolist() == ([0] * 4 if skipped else [-0.625, 0.375, -0.125, 0.375])
    assert not first.tally.any()


def test_evaluation_counts_nothing():
    model = local_model(small_shape(), Moe())
    model.forward([random_batch(small_shape())])
    assert not model.model.blocks["0"].mlp.router.tally.any()


def test_routing_stays_in_fp32_under_bf16():
    bf16 = torch.bfloat16
    router = local_model(small_shape(), Moe(), precision=Precision(*[bf16] * 5)).model.blocks["0"].mlp.router
    with torch.autocast("cpu", bf16):
        routing = router(x := noise(2, 9, 32).to(bf16))
    assert relative_error(routing.lse, (x.double() @ router.weight.double().T).logsumexp(-1)) < 1e-6


def test_the_cost_is_that_of_the_active_experts():
    shape = small_shape(**LLAMA)
    dense, sparse = (ModelCost.of(block, shape, Precision()) for block in (Optimized(), Moe(active=3, shared=1)))
    routers = 2 * 8 * 32
    assert sparse.flops_per_token == dense.flops_per_token + 6 * routers
    assert sparse.parameters - sparse.inactive_parameters == dense.parameters + routers
    assert ModelCost.of(Hashed(), shape, Precision()).inactive_parameters == 2 * 3 * 3 * 12 * 32
    assert "d_mlp" not in ModelCost.of(Moe(d_expert=8), shape, Precision()).keys_read


def test_options_that_cannot_work_are_refused():
    with pytest.raises(ValidationError, match="only 2 experts"):
        Moe(experts=2, active=3)
    with pytest.raises(ValidationError, match="bias_rate has no effect"):
        Moe(bias_rate=0.1)
    with pytest.raises(UserError, match="none of the 2 layers"):
        local_model(small_shape(), Moe(dense_layers=2))
