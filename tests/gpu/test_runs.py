"""Whole runs on a GPU."""

import json

import pytest
import torch

import turnout
from tests.support import commands
from tests.support.commands import losses, read_metrics, write_recipe
from tests.support.models import random_batch
from turnout.base.hardware import World, find_device
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan
from turnout.training.step import train_step


@pytest.fixture
def recipe(gpu, tmp_path):
    return write_recipe(
        tmp_path,
        device=gpu,
        model={"d_model": 128, "seq_len": 256, "dropout": 0.1},
        data={"val_fraction": 0.1},
        precision={"dtype": "auto"},
        block={"name": "optimized", "kernels": "native"},
        loss={"name": "fused_crossentropy", "kernels": "native"},
        train={"steps": 12, "compile": False},
    )


def train(recipe, name, *overrides):
    turnout.train(recipe, f"run_dir={recipe.parent / name}", *overrides, quiet=True)
    return recipe.parent / name


@pytest.mark.parametrize(
    "changes",
    [[], ["precision.dtype=fp16"], ["optimizer=muon"], ["data.mask_documents=true", "data.end_of_document=10"]],
    ids=str,
)
def test_a_deterministic_run_resumes_bit_for_bit(recipe, changes):
    changes = [*changes, "train.deterministic=true"]
    train(recipe, "resumed", *changes, "train.stop_at=5")
    assert read_metrics(train(recipe, "resumed", *changes)) == read_metrics(train(recipe, "whole", *changes))


def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(recipe):
    fp32, cpu = "precision.dtype=fp32", ["device=cpu", "block=standard", "loss=torch_crossentropy"]
    train(recipe, "moved", fp32, "train.stop_at=4")
    train(recipe, "moved", fp32, *cpu, "train.stop_at=8")
    assert losses(train(recipe, "moved", fp32)) == pytest.approx(losses(train(recipe, "whole", fp32, *cpu)), rel=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        "precision=pure",
        "precision.dtype=fp16 mixin=fp16 mixin.initial_scale=256",
        "train.activation_checkpointing=true",
    ],
)
def test_sixteen_bit_runs_follow_fp32(recipe, change):
    expected = losses(train(recipe, "fp32", "precision.dtype=fp32"))
    assert expected[-1] < 0.7 * expected[0]
    assert losses(train(recipe, "narrow", *change.split())) == pytest.approx(expected, rel=2e-2)


def test_fp16_skips_steps_until_its_scale_fits(recipe):
    lines = read_metrics(train(recipe, "run", "precision.dtype=fp16", f"mixin={{name: fp16, initial_scale: {2**22}}}"))
    assert lines[0]["skipped"]
    assert not lines[-1]["skipped"]
    assert lines[-1]["loss"] < lines[0]["loss"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_never_makes_the_host_wait(gpu, recipe, optimizer):
    job = assemble(make_plan(load_recipe(recipe, [f"optimizer={optimizer}"]), World(), find_device(gpu)))
    batch = random_batch(job.plan.shape, 12).map(lambda tensor: tensor.to(gpu))
    first = train_step(job, 1, batch).outcome()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = train_step(job, 2, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second.outcome().metrics["loss"] < first.metrics["loss"]


def test_eval_and_generate_use_what_was_trained(recipe):
    commands.turnout("train", recipe, "train.steps=200", "model.dropout=0")
    run = recipe.parent / "run"
    evaluated = json.loads(commands.turnout("eval", run, "--json").stdout)
    assert evaluated["val_loss"] == pytest.approx(read_metrics(run)[-1]["val_loss"], rel=1e-3)
    text = commands.turnout("generate", run, "--prompt", "the turno", "--max-tokens", 20, "--temperature", 0).stdout
    assert "turnout" in text
