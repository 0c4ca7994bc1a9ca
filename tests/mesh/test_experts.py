"""A mixture of experts has one process's gradients, terms, counts and updates on every layout."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.mesh.harness import FAST, GQA, Case, assemble, assert_same_as_one_process, build, observe, step
from tests.support.experts import Hashed
from tests.support.models import relative_error, small_shape
from turnout.api import UserError, World
from turnout.model.tallies import Tallies
from turnout.testing.ranks import run_ranks
from turnout_plugins.blocks.moe import Moe
from turnout_plugins.mesh.builder import FSDP
from turnout_plugins.optimizers.muon import Muon

TERMS = ("balance_loss", "router_z_loss")
# The terms weigh so much that an error in them shows in every gradient.
BY_LOSS = Case(
    shape={"seq_len": 17},
    block=Moe(experts=4, d_expert=12, balance_weight=1, z_loss=0.1, kernels="reference"),
    micro_batch=2,
    real_labels=(0, 1, 7),
    terms=TERMS,
)
BY_BIAS = Case(
    shape=GQA | {"seq_len": 17, "n_layers": 3},
    block=Moe(experts=6, active=3, d_expert=8, shared=1, dense_layers=1, scoring="sigmoid", balance="bias"),
    loss=FAST["loss"],
    samples=8,
    real_labels=(3, 0),
    terms=TERMS[1:],
    recompute=True,
)
LAYOUTS = {
    2: [{}, {"ep": 2}, {"cp": 2, "ep": 2}, {"tp": 2}],
    4: [
        {},
        {"ep": 2},
        {"dp_replicate": 2, "ep": 2},
        {"cp": 2, "tp": 2, "ep": 2},
        {"pp": 2, "ep": 2},
    ],
}
CASES = {
    ranks: {
        f"{mesh}, {name}": replace(case, mesh=mesh | {"reshard": reshard})
        for mesh in meshes
        for name, case, reshard in (("loss", BY_LOSS, "auto" if ranks == 2 else False), ("bias", BY_BIAS, True))
    }
    for ranks, meshes in LAYOUTS.items()
}
CASES[2] |= {
    f"a rank without tokens, {kernels}": Case({"ep": 2}, block=Hashed(used=1, kernels=kernels), recompute=True)
    for kernels in ("reference", "native")
}
CASES[4]["an outside block"] = Case({"ep": 4}, GQA, Hashed())


def updated(case, distributed=True):
    """A step's figures, and the change that Muon and the balancing bias make to each shard."""
    mesh, gpt, model = build(case, distributed)
    before = [weight.values.clone() for weight in model.weights]
    learning = [
        pair for pair in zip(model.weights, step(case, mesh, model, case.batch(1))[1], strict=True) if pair[0].trainable
    ]
    weights, grads = zip(*learning, strict=True)
    Muon(weight_decay=0).build(weights, case.precision).step(grads, 1.0, torch.tensor(1.0), torch.tensor(False))
    figures = {name: value.item() for name, value in Tallies(gpt, model.weights).close(torch.tensor(False)).items()}
    return figures, {
        weight.name: {
            "shape": weight.shape,
            "offset": weight.offset,
            "owned": weight.owned,
            "change": weight.values - old,
        }
        for weight, old in zip(model.weights, before, strict=True)
        if weight.stacked or not weight.trainable
    }


def observe_and_update(cases):
    return {name: (observe(case), updated(case) if "bias" in name else None) for name, case in cases.items()}


@cache
def observed(ranks):
    return run_ranks(ranks, observe_and_update, CASES[ranks])


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks, cases in CASES.items() for name in cases])
def test_a_layout_gives_the_run_of_one_process(ranks, name):
    # One process takes all samples at once, so this covers the micro-batch too.
    case = replace(CASES[ranks][name], micro_batch=12)
    assert_same_as_one_process(case, [results[name][0] for results in observed(ranks)])


@pytest.mark.parametrize(
    ("ranks", "name"), [(n, name) for n, cases in CASES.items() for name in cases if "bias" in name]
)
def test_a_layout_gives_the_figures_and_the_updates_of_one_process(ranks, name):
    (figures, expected), found = updated(BY_BIAS, distributed=False), [each[name][1] for each in observed(ranks)]
    assert [figures] * ranks == [each for each, _ in found]
    assert expected["blocks.2.mlp.router.balancing_bias"]["change"].any()
    for key, whole in expected.items():
        change = assemble([shards[key] for _, shards in found if key in shards], "change")
        assert relative_error(change, whole["change"]) < 1e-4, key


def test_every_rank_stores_an_even_share_of_the_experts():
    for name in ("{}, bias", "{'ep': 2}, bias"):
        stored = [results[name][0][1]["blocks.1.mlp.experts.up.weight"]["initial"] for results in observed(4)]
        assert [shard.numel() for shard in stored] == [6 * 8 * 32 // 4] * 4


def test_ep_is_taken_from_the_ranks_that_shard_the_weights():
    assert FSDP(cp=2, ep=4).layout(World(1, 8), small_shape(), None).parameter_shards == 8
    with pytest.raises(UserError, match=r"4 does not divide dp_shard 2 x cp 1. Set mesh.ep=2"):
        FSDP(dp_replicate=2, ep=4).layout(World(1, 4), small_shape(), None)
