"""Whole runs that move from layout to layout."""

import os

import pytest
import torch.distributed as dist

import turnout
from tests.support.commands import read_metrics, write_recipe
from turnout.testing.ranks import run_ranks

LEGS = [
    (2, "tp=2"),
    (2, "pp=2"),
    (4, "tp=2 pp=2"),
    (1, ""),
    (4, "pp=2 pp_schedule=interleaved"),
    (4, "cp=2 tp=2"),
    (3, "dp_shard=3"),
    (4, "cp=2 cp_rotate=ring pp=2"),
    (4, "tp=2"),
    (2, "cp=2"),
    (1, ""),
]


def train_as_a_rank(recipe, *overrides):
    os.environ |= {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
    turnout.train(recipe, *overrides, quiet=True)


@pytest.mark.parametrize(
    "sections",
    [
        {"optimizer": {"name": "adamw"}, "model": {}},
        {"optimizer": {"name": "muon"}, "model": {"tie_embeddings": False, "positions": "rope", "mlp": "swiglu"}},
    ],
    ids=["adamw, tied", "muon, untied"],
)
def test_a_run_that_changes_layout_at_every_checkpoint_has_the_curve_of_one_process(tmp_path, sections):
    recipe = write_recipe(
        tmp_path,
        model={"n_layers": 4, "dropout": 0.1, "vocab_size": 259} | sections["model"],
        optimizer=sections["optimizer"],
        data={"val_fraction": 0.021},
        train={"steps": 2 * len(LEGS)},
        eval={"every": 2},
    )
    turnout.train(recipe, f"run_dir={tmp_path / 'alone'}", quiet=True)
    for leg, (ranks, mesh) in enumerate(LEGS, start=1):
        overrides = [f"train.stop_at={2 * leg}", *(f"mesh.{setting}" for setting in mesh.split())]
        if ranks == 1:
            turnout.train(recipe, *overrides, quiet=True)
        else:
            run_ranks(ranks, train_as_a_rank, recipe, *overrides)
    for line, expected in zip(read_metrics(tmp_path / "run"), read_metrics(tmp_path / "alone"), strict=True):
        assert line == pytest.approx(expected, rel=2e-5)
