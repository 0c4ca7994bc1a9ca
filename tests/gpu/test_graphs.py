"""Real CUDA graphs, against the same steps launched one kernel at a time."""

import pytest

import turnout
from tests.support.commands import read_metrics, write_recipe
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
        train={"steps": 12, "deterministic": True, "micro_batch": 8},
        eval={"every": 4},
        checkpoint={"every": 2},
    )


@pytest.mark.parametrize(
    "changes",
    [
        "",
        "precision.dtype=fp16 mixin=fp16 mixin.growth_interval=3 optimizer=muon",
        "precision.dtype=fp32 model.window=64",
        "model.positions=rope model.qk_norm=head model.window=64",
        "train.activation_checkpointing=true",
        "block=standard",
    ],
)
def test_a_run_in_a_graph_is_the_same_bit_for_bit_through_a_resume(recipe, changes):
    def train(name, *overrides):
        turnout.train(recipe, f"run_dir={recipe.parent / name}", *changes.split(), *overrides, quiet=True)
        return read_metrics(recipe.parent / name)

    train("graph", "train.cuda_graph=true", "train.stop_at=7")
    assert train("graph", "train.cuda_graph=true") == train("plain", "train.cuda_graph=false")


def test_auto_replays_a_small_model(gpu, recipe):
    job = assemble(make_plan(load_recipe(recipe, ["train.cuda_graph=auto"]), World(), find_device(gpu)))
    batch = random_batch(job.plan.shape, 12).map(lambda tensor: tensor.to(gpu))
    losses = [train_step(job, step, batch).outcome().metrics["loss"] for step in range(1, 6)]
    assert job.model.replays == 3
    assert losses == sorted(set(losses), reverse=True)


WAITING = """
import turnout
from turnout_plugins.blocks.optimized import Optimized

class Waiting(Optimized):
    def build(self, shape, layer, attention):
        block = super().build(shape, layer, attention)
        block.register_forward_pre_hook(lambda _, inputs: int(inputs[1].step) and None)
        return block

@turnout.hookimpl
def turnout_block():
    yield turnout.Component("waiting", "", Waiting)
"""


def test_a_block_that_reads_a_value_is_refused_a_graph_and_runs_without_one(recipe):
    (plugin := recipe.parent / "waiting.py").write_text(WAITING)
    with pytest.raises(turnout.UserError, match=r"waiting\.py:8"):
        turnout.train(recipe, f"plugins={plugin}", "block=waiting", "train.cuda_graph=true", quiet=True)
    turnout.train(recipe, f"plugins={plugin}", "block=waiting", "train.cuda_graph=auto", quiet=True)
    assert len(read_metrics(recipe.parent / "run")) == 12
