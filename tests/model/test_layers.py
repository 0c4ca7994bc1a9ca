"""The public layers run on the kernels that they are handed, and let any of their parts be replaced."""

from collections import Counter

import pytest
import torch
from torch import nn

from benchmarks.blocks.plain import Sandwich
from tests.support.commands import losses
from tests.support.models import LLAMA, local_model, random_batch, relative_error, small_shape
from turnout import UserError, load_model, train
from turnout.api import Kernels, Linear, Mixin, Objective, Precision
from turnout_plugins.blocks.optimized import Optimized
from turnout_plugins.blocks.standard import Standard

SHAPES = [small_shape(dropout=0.1), small_shape(n_kv_heads=2, **LLAMA)]


def gradients(local):
    batch = random_batch(local.model.shape)
    return local.forward_backward([batch], Objective(Mixin(torch.float32), torch.tensor(48.0)))[1]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("precision", "tolerance"), [(Precision(), 1e-5), (Precision(torch.bfloat16), 3e-2)])
def test_a_block_of_plain_modules_is_adopted_and_computes_what_it_did(shape, precision, tolerance):
    native, plain = (
        local_model(shape, Sandwich(kernels=name), precision=precision) for name in ("native", "reference")
    )
    assert type(native.model.blocks["0"].query.kernels).__name__ == "Native"
    expected = gradients(plain)
    floor = max(float(grad.norm()) for grad in expected) / 10  # A key's bias has no true gradient.
    assert max(relative_error(*pair, floor) for pair in zip(gradients(native), expected, strict=True)) < tolerance


def test_an_adopted_projection_stays_in_fp32_where_a_block_turns_autocast_off():
    layer = local_model(SHAPES[0], Sandwich(), precision=Precision(torch.bfloat16)).model.blocks["0"].query
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.ones(32)).dtype == torch.bfloat16
        with torch.autocast("cpu", enabled=False):
            assert layer(torch.ones(32)).dtype == torch.float32


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("builder", [Standard(), Optimized()], ids=["standard", "optimized"])
@pytest.mark.parametrize("way", ["wrapped", "hooked"])
def test_every_projection_can_be_replaced(shape, builder, way):
    batch = random_batch(shape)
    for name in [name for name, part in local_model(shape).model.blocks["0"].named_modules() if type(part) is Linear]:
        replaced, scaled = (local_model(shape, builder).model for _ in range(2))
        for model in (replaced, scaled):
            for parameter in model.blocks["0"].get_submodule(name).parameters():
                parameter.detach().add_(0.1).mul_(2 if model is scaled else 1)
        layer = replaced.blocks["0"].get_submodule(name)
        if way == "wrapped":
            replaced.blocks["0"].set_submodule(name, Doubled(layer))
        else:
            layer.register_forward_hook(lambda _, inputs, output: 2 * output)
        assert relative_error(replaced(batch), scaled(batch)) < 1e-6, name


CALLS = Counter()


class Counting(Kernels):
    def activate(self, up, gate, kind):
        CALLS[torch.is_grad_enabled(), up.shape[1]] += 1
        return super().activate(up, gate, kind)


def test_a_plugin_that_overrides_one_kernel_serves_training_evaluation_and_generation(recipe, capsys):
    (plugin := recipe.with_name("mine.py")).write_text(
        f"import turnout\n@turnout.hookimpl\n"
        f"def turnout_kernels(): yield turnout.Component('mine', '', '{__name__}:Counting')"
    )
    train(recipe, f"plugins={plugin}", "block.kernels=mine", "data.val_fraction=0.01")
    assert "mine: activate" in capsys.readouterr().out
    load_model(recipe.parent / "run", f"plugins={plugin}", "block.kernels=mine").generate("a", max_tokens=2)
    assert CALLS[True, 16] == 2 * 8 and CALLS[False, 16] and CALLS[False, 1]
    train(recipe, f"run_dir={recipe.parent / 'native'}", "data.val_fraction=0.01", quiet=True)
    assert losses(recipe.parent / "run") == pytest.approx(losses(recipe.parent / "native"), rel=1e-4)


def test_unknown_kernels_are_named_where_they_were_written(recipe):
    with pytest.raises(UserError, match=r"override 'loss.kernels=nativ': loss.kernels: .*Did you mean 'native'"):
        train(recipe, "loss.kernels=nativ")
