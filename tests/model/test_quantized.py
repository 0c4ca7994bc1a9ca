"""`precision.matmul`: beside 16-bit matmuls, the standard block, the reference kernels, and one process."""

import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import turnout
from tests.support.commands import losses, read_metrics, write_recipe
from tests.support.models import random_batch, relative_error
from turnout.api import Objective, World
from turnout.base.hardware import find_device
from turnout.recipe.recipe import load_recipe
from turnout.testing import run_ranks
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan
from turnout.training.step import train_step

FORMATS = pytest.mark.parametrize("matmul", ["int8", "fp8"])
LLAMA = "model={norm: rmsnorm, mlp: swiglu, positions: rope, bias: false}"
EMULATED = "block.kernels=reference"


def job_of(*overrides):
    """On a CPU that is said to multiply in both formats, which our kernels then do with PyTorch's plain loops."""
    sizes = "model={n_layers: 2, n_heads: 2, d_model: 32, seq_len: 16}", "data.train={source: stdlib}"
    recipe = load_recipe("base", [*sizes, "precision.dtype=fp32", "optimizer.lr=0", *overrides])
    world = World(1, dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else World()
    return assemble(make_plan(recipe, world, replace(find_device("cpu"), matmuls=("int8", "fp8"))))


def gradients(*overrides):
    """Of a second step, since fp8 takes its scales from the first."""
    job = job_of(*overrides)
    train_step(job, 1, batch := random_batch(job.plan.shape))
    _, grads = job.model.forward_backward(
        batch.split(job.plan.micro_batch), Objective(job.optimizer.mixin, torch.ones(()))
    )
    return {weight.name: grad for weight, grad in zip(job.model.weights, grads, strict=True) if grad.numel()}


def largest_error(found, expected):
    assert found.keys() == expected.keys()
    return max(relative_error(found[name], expected[name]) for name in expected if expected[name].norm() > 1e-6)


@pytest.mark.parametrize(("matmul", "bound"), [("int8", 0.03), ("fp8", 0.2)])
@pytest.mark.parametrize("model", ["model.bias=true", LLAMA, "model.mlp=geglu"])
def test_gradients_are_near_the_exact_ones_and_the_same_on_every_path(matmul, bound, model):
    fused = gradients(model, f"precision.matmul={matmul}")
    assert bound / 30 < largest_error(fused, gradients(model)) < bound
    for other in ("block=standard", EMULATED, "train.micro_batch=1", "train.activation_checkpointing=true"):
        assert largest_error(gradients(model, f"precision.matmul={matmul}", other), fused) < bound / 10, other


@FORMATS
@pytest.mark.parametrize(
    "other", ["adapter=lora", "block=moe", "precision={name: pure, dtype: bf16}", "train.freeze=up"]
)
def test_it_works_beside_other_features(matmul, other):
    assert 0 < largest_error(gradients(other, f"precision.matmul={matmul}"), gradients(other)) < 0.35


@FORMATS
def test_each_weight_is_quantized_once_a_step(matmul, monkeypatch):
    job = job_of(f"precision.matmul={matmul}", "train.micro_batch=1", EMULATED)
    weight, seen, quantize = job.gpt.blocks["0"].mlp.up.weight, [], type(job.plan.block.runs_on).quantize
    monkeypatch.setattr(type(job.plan.block.runs_on), "quantize", lambda *a: seen.append(a[1]) or quantize(*a))
    for step in (1, 2, 3):
        train_step(job, step, random_batch(job.plan.shape))
    assert sum(x.data_ptr() == weight.data_ptr() for x in seen) == 3 - (matmul == "fp8")


def test_an_outlier_skips_the_step_and_the_next_has_room_for_it():
    job = job_of("precision.matmul=fp8", "optimizer.lr=0.01")
    batch, weights = random_batch(job.plan.shape), {weight.name: weight.values for weight in job.model.weights}
    lines = [train_step(job, 1, batch).outcome().metrics]
    weights["blocks.1.mlp_norm.weight"][3] = 1000
    before = weights["tokens.weight"].clone()
    lines.append(train_step(job, 2, batch).outcome().metrics)
    assert torch.equal(weights["tokens.weight"], before)
    lines += [train_step(job, step, batch).outcome().metrics for step in (3, 4, 5)]
    assert [(line["skipped"], line["fp8_overflow"]) for line in (*lines[:2], lines[-1])] == [(0, 0), (1, 1), (0, 0)]


def test_a_value_that_is_not_finite_shows_through_int8():
    job = job_of("precision.matmul=int8")
    job.gpt.blocks["0"].mlp_norm.weight.data[0] = math.nan
    assert train_step(job, 1, random_batch(job.plan.shape)).outcome().metrics["skipped"]


@FORMATS
def test_a_run_resumes_exactly_and_also_into_and_out_of_8_bits(tmp_path, matmul):
    recipe, narrow = write_recipe(tmp_path, data={"val_fraction": 0.1}), (f"precision.matmul={matmul}", EMULATED)
    whole = turnout.train(recipe, *narrow, f"run_dir={tmp_path / 'whole'}", quiet=True)
    turnout.train(recipe, *narrow, "train.stop_at=3", quiet=True)
    assert read_metrics(turnout.train(recipe, *narrow, quiet=True).run_dir) == read_metrics(whole.run_dir)
    assert turnout.evaluate(whole.run_dir).val_loss == pytest.approx(whole.val_loss, rel=1e-6)
    for stop, settings in ((2, ()), (5, narrow), (8, ())):
        turnout.train(recipe, *settings, f"train.stop_at={stop}", f"run_dir={tmp_path / 'mixed'}", quiet=True)
    assert losses(tmp_path / "mixed") == pytest.approx(losses(whole.run_dir), rel=1e-2)


def test_hardware_that_lacks_the_format_is_named(recipe):
    with pytest.raises(turnout.UserError, match=r"cannot multiply in fp8, which needs a Hopper.*kernels=reference"):
        turnout.train(recipe, "precision.matmul=fp8")
    assert not (recipe.parent / "run").exists()
    assert turnout.check(recipe, "precision={matmul: fp8, dtype: bf16}", gpu="h100").memory
    with pytest.raises(turnout.UserError, match="A100 cannot multiply in fp8"):
        turnout.check(recipe, "precision.matmul=fp8", gpu="a100")


MESHES = ["{dp_shard: 2}", "{dp_shard: 2, reshard: true}", "{cp: 2}", "{tp: 2}", "{pp: 2}"]


def curve(matmul, *mesh):
    job = job_of(LLAMA, f"precision.matmul={matmul}", "optimizer.lr=0.01", "schedule=constant", "train.steps=3", *mesh)
    ranks, batch = job.plan.layout.data, random_batch(job.plan.shape, 4)
    own = batch.map(lambda tensor: tensor.chunk(ranks.size)[ranks.rank])
    lines = [train_step(job, step, own).outcome().metrics for step in (1, 2, 3)]
    scored = job.model.forward([own]).clone()
    if dist.is_initialized():
        dist.all_reduce(scored)
    return [scored.item(), *(line[key] for line in lines for key in ("loss", "grad_norm"))]


class Gathers(TorchDispatchMode):
    sent = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "all_gather_copy_in" in str(function):
            self.sent += sum(part.nbytes for part in args[0])
        return function(*args, **kwargs or {})


def on_each_mesh():
    curves = {(matmul, mesh): curve(matmul, f"mesh={mesh}") for matmul in ("int8", "fp8") for mesh in MESHES}
    sent = []
    for matmul in ("null", "int8", "fp8"):
        job = job_of("model.d_model=128", f"precision={{matmul: {matmul}, dtype: bf16}}")
        train_step(job, 1, random_batch(job.plan.shape))
        with Gathers() as gathers:
            train_step(job, 2, random_batch(job.plan.shape))
        sent.append(gathers.sent)
    return curves, sent


def test_every_mesh_gives_the_run_of_one_process_and_weights_travel_in_8_bits():
    curves, (wide, *narrow) = run_ranks(2, on_each_mesh)[0]
    alone = {matmul: curve(matmul) for matmul in ("int8", "fp8")}
    for (matmul, mesh), found in curves.items():
        assert found == pytest.approx(alone[matmul], rel=2e-3), (matmul, mesh)
    assert max(narrow) < 0.6 * wide
