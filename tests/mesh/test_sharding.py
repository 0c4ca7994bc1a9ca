"""What each rank holds, and what cannot be laid out."""

import pytest
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.mesh.blocks import Failing, SharedByLayers, WithOwnAttention, WithScalar, WrongSplit
from tests.mesh.harness import GQA, Case, build, observe, step
from turnout.api import Precision, UserError
from turnout.testing.ranks import run_ranks
from turnout_plugins.mesh.axes import Axes
from turnout_plugins.mesh.groups import Meshes
from turnout_plugins.optimizers.adamw import AdamW

EVEN = GQA | {"vocab_size": 64}
HALVES = [{"dp_shard": 2}, {"cp": 2}, {"tp": 2}, {"pp": 2}]


def stored_bytes(mesh, distributed=True):
    _, _, model = build(Case(mesh, EVEN), distributed)
    state = AdamW().build(model.weights, Precision()).state
    moments = [tensor for tensors in state.values() for tensor in tensors.values() if tensor.ndim]
    return sum(w.values.untyped_storage().nbytes() for w in model.weights), sum(tensor.nbytes for tensor in moments)


def stored_bytes_of_each():
    return [stored_bytes(mesh) for mesh in HALVES]


def test_each_axis_but_replication_halves_the_parameters_and_the_optimizer_state():
    whole = stored_bytes({}, distributed=False)
    for shard, cp, tp, pp in run_ranks(2, stored_bytes_of_each):
        assert shard == cp == (whole[0] // 2, whole[1] // 2)
        # The norms' gains are not divided.
        assert tp == pytest.approx(shard, rel=0.01)
        assert pp == pytest.approx(shard, rel=0.01)


def most_blocks_gathered(mesh):
    """The most that are whole at once in a step, and how many are after it and after an evaluation."""
    case = Case(mesh, {"n_layers": 6}, micro_batch=2)
    mesh, gpt, model = build(case)
    counts = []

    def count(*_):
        counts.append(
            sum(type(b.mlp.up.weight) is not DTensor and not b.mlp.up.weight.is_meta for b in gpt.blocks.values())
        )

    for block in gpt.blocks.values():
        block.register_forward_hook(count)
        block.mlp.register_full_backward_pre_hook(count)
    step(case, mesh, model, case.batch(0))
    most = max(counts)
    count()
    after_step = counts[-1]
    model.forward([case.batch(0)])
    count()
    return most, after_step, counts[-1]


@pytest.mark.parametrize(
    ("mesh", "most"), [({"reshard": True}, 1), ({"reshard": False}, 6), ({"reshard": True, "pp": 2}, 1)]
)
def test_resharding_keeps_one_block_whole_at_a_time_and_none_is_left_whole(mesh, most):
    assert run_ranks(2, most_blocks_gathered, mesh) == 2 * [(most, 0, 0)]


def ranks_of_each_mesh(axes):
    return {name: dist.get_process_group_ranks(mesh.get_group()) for name, mesh in Meshes(axes, "cpu").items()}


def test_the_derived_meshes_are_built_also_at_size_one():
    assert run_ranks(4, ranks_of_each_mesh, Axes(pp=1, dp_replicate=2, dp_shard=1, cp=2, tp=1))[1] == {
        "pp": [1],
        "dp_replicate": [1, 3],
        "dp_shard": [1],
        "cp": [0, 1],
        "tp": [1],
        "dp": [1, 3],
        "dp_shard_cp": [0, 1],
        "dp_cp": [0, 1, 2, 3],
    }


@pytest.mark.parametrize(
    ("block", "mesh", "message"),
    [
        (WithScalar(), {}, r"cannot shard gain, which has no axes. Give it the shape \(1,\)"),
        (SharedByLayers(), {"pp": 2}, "layers 0 and 1 share mlp.up.weight"),
        (WrongSplit(changes={"branches": ("atention",)}), {"tp": 2}, "names the branch 'atention'"),
        (WrongSplit(changes={"axes": {"mlp.up.bias": 1}}), {"tp": 2}, "cuts 'mlp.up.bias' along axis 1"),
        (WrongSplit(changes={"units": {}}), {"tp": 2}, "an axis of 33, which tp 2 does not divide"),
    ],
)
def test_a_block_that_cannot_be_laid_out_is_refused_with_the_cause(block, mesh, message):
    with pytest.raises(UserError, match=message):
        run_ranks(2, build, Case(mesh, {"d_mlp": 33 if "33" in message else 32}, block))


def test_a_block_that_would_attend_only_to_its_own_ranks_tokens_is_refused():
    with pytest.raises(UserError, match="this block never calls it"):
        run_ranks(2, observe, Case({"cp": 2}, block=WithOwnAttention()))


def test_an_error_in_a_pipeline_stage_comes_out_as_it_was_raised():
    with pytest.raises(MemoryError, match="no room for layer 1"):
        run_ranks(2, observe, Case({"pp": 2}, block=Failing()))
