"""A model's size and the keys that it reads, against PyTorch's own counts."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from turnout_sandwich.block import Sandwich
from turnout_speedrun.block import Speedrun

from tests.commands.blocks import OneHead
from tests.mesh.blocks import IrregularBuilder
from tests.support.models import LLAMA, local_model, random_batch, small_shape
from turnout import UserError, compare, train
from turnout.api import Precision
from turnout.model.cost import ModelCost
from turnout_plugins.blocks.optimized import Optimized
from turnout_plugins.blocks.standard import Standard

SHAPES = [small_shape(vocab_size=64), small_shape(vocab_size=64, n_kv_heads=2, d_mlp=40, **LLAMA)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("builder", [Standard, Optimized, Speedrun, OneHead])
def test_flops_and_parameters_are_those_of_the_model_that_is_built(shape, builder):
    model, batch = local_model(shape, builder(kernels="reference")).model, random_batch(shape)
    cost = ModelCost.of(builder(), shape, Precision())
    with FlopCounterMode(display=False) as counter:
        model(batch).backward()
    matmuls = sum(
        count for operator, count in counter.get_flop_counts()["Global"].items() if "attention" not in str(operator)
    )
    attention = 6 * shape.seq_len * shape.n_layers * (8 if builder is OneHead else shape.d_model)
    assert cost.flops_per_token == matmuls // batch.tokens.numel() + attention
    assert cost.parameters == sum(p.numel() for name, p in model.named_parameters() if not name.startswith("norm."))


def test_a_model_too_large_for_any_memory_is_sized():
    shape = small_shape(d_model=2**18, n_heads=2**10, n_layers=3)
    assert ModelCost.of(Optimized(), shape, Precision(torch.bfloat16)).parameters > 3 * 12 * 2**36


def test_frozen_weights_are_told_from_those_that_learn():
    block = ModelCost.of(IrregularBuilder(), SHAPES[0], Precision()).blocks[0]
    assert block.parameters - block.trainable == 32 * 32 + 32


@pytest.mark.parametrize("builder", [Standard, Optimized, Sandwich, Speedrun])
def test_the_built_ins_and_the_examples_read_every_key(builder):
    assert ModelCost.of(builder(), SHAPES[1], Precision()).keys_read == vars(SHAPES[1]).keys()


def test_the_header_names_the_keys_that_a_block_never_reads(recipe, capsys):
    keys = "model.mlp=swiglu", "model.positions=rope", "model.norm=rmsnorm", "model.d_mlp=auto"
    train(recipe, "plugins=tests.commands.blocks", "block=one_head", "train.steps=1", *keys)
    assert "sets model.mlp, model.n_heads, model.positions, which the block one_head never" in capsys.readouterr().out


def test_compare_refuses_to_vary_a_key_that_the_block_never_reads(recipe):
    with pytest.raises(UserError, match=r"--vary model.mlp: the block one_head never reads it"):
        compare(
            recipe,
            "plugins=tests.commands.blocks",
            "block=one_head",
            vary="model.mlp=gelu,swiglu",
            out=recipe.parent / "out",
        )
    assert not (recipe.parent / "out").exists()
