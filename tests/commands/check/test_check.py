import json

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.commands import turnout, write_recipe
from turnout import UserError, check, train

PLUGIN = """
import torch
from turnout import Component, hookimpl
from turnout.api import BlockBuilder

class Layer(torch.nn.Module):
    def __init__(self, width, hidden, routes):
        super().__init__()
        self.up, self.down, self.routes = torch.nn.Linear(width, hidden), torch.nn.Linear(hidden, width), routes
        self.slopes = torch.arange(4).exp2().tolist()

    def forward(self, x, context):
        if self.routes and x.sum() > 0:
            return x
        return x + self.down(self.up(x).relu())

class Widening(BlockBuilder):
    routes: bool = False
    last: int = 64

    def build(self, shape, layer, attention):
        return Layer(shape.d_model, self.last if layer == shape.n_layers - 1 else 64, self.routes)

@hookimpl
def turnout_block():
    yield Component("widening", "Its last layer is wider", Widening)
"""


def test_the_8b_recipe_is_sized_for_512_gpus_without_data_a_gpu_or_a_compiler(tmp_path):
    arguments = ["llama-8b", "--nodes", 64, "--nproc", 8, "--gpu", "H100", "--json"]
    found = json.loads(turnout("check", *arguments, cwd=tmp_path, env={"TURNOUT_CACHE": str(tmp_path / "c")}).stdout)
    assert found["parameters"] == 8_030_261_248  # Llama 3 8B's published count.
    assert found["mesh"]["dp_shard"] == 512 and found["fits"]
    assert found["memory"]["parts"]["weights"] == pytest.approx(4 * 8_030_261_248 / 512, rel=1e-3)
    assert found["memory"]["parts"]["optimizer"] == pytest.approx(8 * 8_030_261_248 / 512, rel=1e-3)
    assert found["epochs"] is None and "not checked" in found["header"]["data"]
    assert found["resume_nodes"] == [1, 2, 4, 8, 16, 32, 64]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_run_that_does_not_fit_its_target_is_reported_and_fails(recipe):
    result = turnout("check", recipe, "--memory", 0.0001, status=2)
    assert "optimizer state" in result.stdout and "does not fit in the 105 KiB" in result.stdout
    assert "Traceback" not in result.stderr


def test_check_resolves_a_recipe_as_train_does_and_knows_its_saved_run(recipe):
    found, summary = check(recipe), train(recipe, quiet=True)
    assert found.recipe | {"run_dir": "."} == yaml.safe_load((recipe.parent / "run/recipe.yaml").read_text())
    assert found.parameters == summary.parameters
    samples = ((recipe.parent / "corpus.txt").stat().st_size - 1) // 16
    assert (found.tokens, found.epochs) == (8 * 12 * 16, 8 * 12 / samples)
    assert "holds this run at step 8" in check(recipe, "train.steps=9").notes[-1]
    assert "would not resume" in check(recipe, "seed=1").notes[-1]


@pytest.mark.parametrize(("gpu", "dtype"), [("V100", "fp16"), ("NVIDIA H100 80GB HBM3", "bf16")])
def test_auto_is_resolved_for_the_target(gpu, dtype):
    resolved = check("gpt2-124m", gpu=gpu, nproc=8).recipe
    assert (resolved["precision"]["dtype"], resolved["mixin"]["name"]) == (dtype, f"turnout/{dtype}")
    assert (resolved["train"]["micro_batch"] == 64) == (dtype == "bf16")


@pytest.mark.parametrize(("partitioner", "nodes"), [("orig", [1, 2, 4, 6, 12]), ("reserved", [1, 2, 3, 4, 6, 12])])
def test_the_node_counts_for_a_resume_are_the_partitioners(recipe, partitioner, nodes):
    overrides = f"partitioner={partitioner}", "partitioner.num_canonical_nodes=2"
    assert check(recipe, *overrides, nodes=2).resume_nodes == nodes


def test_node_counts_keep_tensor_and_pipeline_groups_whole(recipe):
    assert check(recipe, "mesh.tp=2", "mesh.pp=2", nodes=2, nproc=2).resume_nodes == [2, 4, 6, 8, 12, 24]
    assert check(recipe, "mesh.dp_shard=4", nodes=2, nproc=2).resume_nodes == [2]


@pytest.mark.parametrize(
    ("overrides", "target", "message"),
    [
        ([], {"nodes": 5}, "12 samples do not divide among 5"),
        (["mesh.tp=3"], {"nproc": 3}, "tp 3 does not divide.*nearest"),
        (["data.train=absent.txt"], {}, "absent.txt"),
        (["data.train=null"], {}, "model.vocab_size"),
        (["block=optimised"], {}, "optimized"),
        ([], {"gpu": "H1000"}, "Did you mean 'h100'"),
        ([], {"memory": float("nan")}, "--memory"),
        ([], {"nodes": 10**9}, "--nodes"),
    ],
)
def test_a_mistake_is_named(recipe, overrides, target, message):
    with pytest.raises(UserError, match=message):
        check(recipe, *overrides, **target)


def test_a_third_partys_block_is_sized_layer_by_layer_from_its_own_code(tmp_path):
    (tmp_path / "widening.py").write_text(PLUGIN)
    recipe = write_recipe(tmp_path, plugins=["widening.py"], block="widening")
    narrow, wide = check(recipe), check(recipe, "block.last=1064")
    assert wide.parameters - narrow.parameters == 1000 * (2 * 32 + 1)
    # The backward pass needs the activation's fp32 output for each token.
    assert wide.memory.largest["activations"] - narrow.memory.largest["activations"] == 12 * 16 * 1000 * 4

    routed = check(recipe, "block.routes=true")
    assert routed.memory is None and routed.fits is None and "memory is not estimated" in routed.notes[0]
    assert routed.parameters == narrow.parameters


@settings(max_examples=12, phases=[Phase.generate])
@given(
    recipe=st.sampled_from(["gpt2-124m", "gpt2-1.3b", "llama-1b"]),
    gpu=st.sampled_from(["T4", "A100-40GB", "H100"]),
    mesh=st.sampled_from(["dp_shard=8", "cp=4", "tp=4", "pp=4", "reshard=false"]),
    change=st.sampled_from(
        [
            "block=standard",
            "loss=torch_crossentropy",
            "model.dropout=0.1",
            "precision.dtype=fp32",
            "precision=full",
            "train.activation_checkpointing=true",
        ]
    ),
)
def test_an_automatic_micro_batch_fits_with_room_to_spare(recipe, gpu, mesh, change):
    found = check(recipe, f"mesh.{mesh}", change, "train.global_batch=4096", "model.n_layers=8", gpu=gpu, nproc=8)
    assert found.micro_batch == 1 or found.memory.peak <= 0.9 * found.target.memory
