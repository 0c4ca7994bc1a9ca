"""A precision policy means on a mesh what it means in one process, and the collectives carry its dtypes."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.mesh.blocks import IrregularBuilder
from tests.mesh.harness import FAST, Case, assert_same_as_one_process, build, observe_all, step
from turnout.api import Mixin
from turnout.base.collective import sum_over_ranks
from turnout.base.hardware import find_device
from turnout.testing.ranks import run_ranks
from turnout.training.optimizer import MixedOptimizer
from turnout_plugins.mixins import FP16
from turnout_plugins.optimizers.adamw import AdamW
from turnout_plugins.precision import Custom, Default, Full, Pure

BF16, FP32, HALF = torch.bfloat16, torch.float32, torch.float16
POLICIES = {
    "full": (Full(dtype="bf16"), FP32, FP32),
    "default": (Default(dtype="bf16"), BF16, FP32),
    "pure": (Pure(dtype="bf16"), BF16, BF16),
    "custom": (Custom(dtype="bf16", reduce_dtype="bf16"), FP32, BF16),
    "default fp16": (Default(dtype="fp16"), HALF, FP32),
    "pure fp16": (Pure(dtype="fp16"), HALF, HALF),
}
"""Each with the dtypes in which it gathers parameters and reduces gradients."""
MESHES = {"shard": {}, "replicate": {"dp_replicate": 2}, "ring": {"cp": 2, "cp_rotate": "ring"}, "cp": {"cp": 2}}
MESHES |= {"tp": {"tp": 2}, "pp": {"pp": 2}}


def under(policy, mesh, **changes):
    precision = POLICIES[policy][0].build(find_device("cpu"))
    mixin = FP16(initial_scale=1024).build(precision) if precision.needs_loss_scaling else Mixin(BF16)
    return Case(MESHES[mesh], precision=precision, mixin=mixin, **FAST | changes)


CASES = {f"{policy} on shard": under(policy, "shard") for policy in POLICIES}
CASES |= {f"{policy} on {mesh}": under(policy, mesh) for policy in ("default", "pure fp16") for mesh in MESHES}
CASES |= {"default, irregular block": under("default", "shard", block=IrregularBuilder(), micro_batch=2)}


@cache
def observed():
    return run_ranks(2, observe_all, CASES)


@pytest.mark.parametrize("name", CASES)
def test_gradients_agree_with_one_process_to_the_rounding_of_the_dtype(name):
    tolerance = 3 * torch.finfo(CASES[name].precision.compute).eps
    assert_same_as_one_process(CASES[name], [results[name] for results in observed()], tolerance)


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = defaultdict(set)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            # These models stay gathered through a step, so the backward pass only reduces.
            kind = "gather" if torch._C._current_graph_task_id() == -1 else "reduce"
            self.dtypes[kind] |= {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        return operation(*args, **kwargs or {})


def collectives_of_each_policy(stock):
    if stock:  # As under NCCL.
        FSDPModule.set_custom_all_gather = FSDPModule.set_custom_reduce_scatter = lambda *_: None
    found = {}
    for policy, axis in [(policy, axis) for policy in POLICIES for axis in ("shard", "replicate")]:
        case = under(policy, axis)
        mesh, _, model = build(case)
        with Collectives() as seen:
            _, grads = step(case, mesh, model, case.batch(0))
        stored = {tensor.dtype for tensor in [*grads, *(weight.values for weight in model.weights)]}
        found[policy, axis] = dict(seen.dtypes), stored
    return found


@pytest.mark.parametrize("stock", [False, True])
def test_the_collectives_carry_the_dtypes_that_each_policy_names(stock):
    for found in run_ranks(2, collectives_of_each_policy, stock):
        for policy, (_, gathered, reduced) in POLICIES.items():
            assert found[policy, "shard"] == ({"gather": {gathered}, "reduce": {reduced}}, {FP32}), policy
            assert found[policy, "replicate"] == ({"reduce": {reduced}}, {FP32}), policy


def many_equal_micro_batches():
    """The gradient of one sample, and of the same sample as 64 micro-batches."""
    case = replace(under("pure", "pp"), samples=2, micro_batch=1)
    mesh, _, model = build(case)
    one = case.batch(0).map(lambda tensor: tensor[:1])
    # A power of two, so that dividing by the count of tokens rounds nothing.
    many = one.map(lambda tensor: tensor.repeat_interleave(64, 0))
    grads = [step(case, mesh, model, batch)[1] for batch in (one, many)]
    return [(a, b) for weight, a, b in zip(model.weights, *grads, strict=True) if weight.name.startswith("blocks")]


def test_micro_batches_add_up_in_fp32_under_a_16_bit_reduction():
    for pairs in run_ranks(2, many_equal_micro_batches):
        assert all(one.equal(many) and one.any() for one, many in pairs)


def overflow_on_one_rank(mesh_name):
    """For a clean step, one with an infinity on rank 1 only, and a clean one: the decision, and what moved."""
    case = under("default fp16", mesh_name)
    mesh, gpt, model = build(case)
    mixin = FP16(initial_scale=1024, hysteresis=1).build(case.precision)
    optimizer = MixedOptimizer(AdamW().build(model.weights, case.precision), mixin, model.weights, clip=1.0)
    state = [shard.values for shard in (*model.weights, *optimizer.state_shards())]
    history = []

    def spoil(module, args, out):
        if dist.get_rank() == 1 and len(history) == 1:
            out.register_hook(lambda grad: grad * torch.inf)

    gpt.blocks["1"].register_forward_hook(spoil)
    for seed in range(3):
        before = [tensor.clone() for tensor in state]
        _, grads = step(replace(case, mixin=mixin), mesh, model, case.batch(seed))
        _, skipped = optimizer.step(grads, sum_over_ranks(optimizer.squared_norm(grads)), lr=1e-3)
        moved = not all(map(torch.equal, before, state))
        history.append((bool(skipped), moved, mixin.get_grad_div_scale()))
    return history


@pytest.mark.parametrize("mesh", ["shard", "replicate", "ring", "tp", "pp"])
def test_an_infinity_on_one_rank_makes_all_skip_and_changes_nothing(mesh):
    assert run_ranks(2, overflow_on_one_rank, mesh) == 2 * [
        [(False, True, 1024), (True, False, 512), (False, True, 512)]
    ]


class DoublingBetweenStages(Mixin):
    def pre_backward_by_grad(self, tensor, grad):
        assert tensor.shape == grad.shape
        return 2 * grad


def gradient_ratios():
    case = Case({"pp": 2}, {"tie_embeddings": False})
    mesh, _, model = build(case)
    norms = [
        torch.stack([grad.norm() for grad in step(replace(case, mixin=mixin), mesh, model, case.batch(0))[1]])
        for mixin in (DoublingBetweenStages(FP32), Mixin(FP32))
    ]
    return set((norms[0] / norms[1]).tolist())


def test_the_mixin_sees_each_gradient_that_enters_a_stage_from_the_next():
    assert run_ranks(2, gradient_ratios) == [{2.0}, {1.0}]
