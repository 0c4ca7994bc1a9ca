"""The block that a trained model needs, and whether another computes the same."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from turnout.base.errors import UserError
from turnout.base.hardware import find_device
from turnout.contracts.attention import Attention
from turnout.contracts.batch import Context, Mask
from turnout.contracts.block import STANDARD_LAYOUT, Output
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.attention import TorchAttention
from turnout.model.block import BlockBuilder
from turnout.recipe.recipe import Choice
from turnout.registry.discovery import Registry

BlockSettings = Mapping[str, Any]
"""A recipe's `block` section: a name, and options."""

STANDARD_BLOCK: BlockSettings = {"name": "turnout/optimized"}
_TOLERANCE = 2e-5
_LENGTH = 24


def choose_block(settings: BlockSettings, registry: Registry) -> Choice[BlockBuilder]:
    return choose_component("block", settings, registry)


def choose_component(kind: str, settings: Mapping[str, Any], registry: Registry) -> Choice[Any]:
    """From a recipe's section as a checkpoint or an architecture gives it."""
    offer = registry.find(kind, settings["name"])
    try:
        return Choice(offer, offer.load()(**{key: value for key, value in settings.items() if key != "name"}))
    except ValidationError as error:
        if not (problem := error.errors()[0])["loc"]:
            raise UserError(f"{kind}: {problem['msg'].removeprefix('Value error, ')}.") from None
        raise UserError(f"{kind}.{problem['loc'][0]} cannot be {problem['input']!r:.60}. {problem['msg']}.") from None


def without_kernels(settings: BlockSettings) -> dict[str, Any]:
    """Less the options that say how a block is computed, which belong to a machine."""
    return {key: value for key, value in settings.items() if key not in BlockBuilder.kernel_options}


def computes_alike(one: BlockBuilder, other: BlockBuilder, shape: ModelShape) -> bool:
    """Whether two blocks have the same parameters and results. If nothing says so, both are run at a small width."""
    if one.layout == other.layout == STANDARD_LAYOUT:
        return True
    if type(one) is type(other) and (stated := one.mathematics(shape)) is not None:
        return stated == other.mathematics(shape)
    if type(one) is type(other) and without_kernels(one.model_dump()) == without_kernels(other.model_dump()):
        return True
    if one.logit_cap() != other.logit_cap():
        return False
    heads: dict[str, Any] = {"n_heads": 2, "n_kv_heads": 2 if shape.group == 1 else 1, "d_model": 2 * shape.head_dim}
    small = replace(shape, **heads, d_mlp=64, vocab_size=64, seq_len=_LENGTH, max_positions=_LENGTH, dropout=0.0)
    try:
        these, those = _results(one, small), _results(other, small)
    except Exception:
        return False  # A block that works only at its own sizes cannot be shown to be alike.
    return these.keys() == those.keys() and all(
        these[name].shape == result.shape and (these[name] - result).norm() <= _TOLERANCE * result.norm()
        for name, result in those.items()
    )


@torch.no_grad()
def _results(builder: BlockBuilder, shape: ModelShape) -> dict[str, Tensor]:
    """Each layer's parameters and output, and those of the final norm, from seeded values."""
    builder = builder.model_copy(deep=True).resolve(find_device("cpu"), Precision())
    generator, found = torch.Generator().manual_seed(0), {}

    def filled(label: str, module: nn.Module) -> nn.Module:
        for name, parameter in sorted(module.named_parameters()):
            spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1.0
            found[f"{label}.{name}"] = parameter.normal_(std=spread, generator=generator)
        return module.eval()

    x, positions = torch.randn(1, _LENGTH, shape.d_model, generator=generator), torch.arange(_LENGTH)[None]
    context = Context(positions, positions, Mask(), torch.float32, tokens=positions, step=torch.tensor(1), embedding=-x)
    with torch.random.fork_rng(devices=[]):
        for layer in range(shape.n_layers):
            block = builder.build(shape, layer, Attention(TorchAttention(), layer, shape.window_of(layer)))
            returned = filled(str(layer), block)(x.clone(), context)
            found[str(layer)] = returned.x if isinstance(returned, Output) else returned
        found["norm"] = filled("norm", builder.norm(shape))(x)
    return found
