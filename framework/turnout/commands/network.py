"""A trained model in the memory of one device, for generation."""

import torch
from torch import Tensor

from turnout.checkpoints.merging import merged
from turnout.commands.opening import Opened
from turnout.contracts.block import STANDARD_LAYOUT
from turnout.contracts.weight import Weight
from turnout.model.generation.decoding import Network
from turnout.model.generation.kv_cache import DecodingAttention
from turnout.model.initial import give_memory, model_on_meta
from turnout.registry.kernels import resolve
from turnout.training.sizing import check_fits


def load_network(opened: Opened) -> Network:
    recipe, device = opened.recipe, opened.device.torch
    precision = recipe.precision.options.build(opened.device)
    block = resolve("block", recipe.block.options, opened.device, precision, recipe.registry)
    attention = DecodingAttention(block.attention_backend())
    gpt = model_on_meta(opened.shape, precision, block, attention, recipe.loss.options, device, recipe.settings.seed)
    need = precision.parameter.itemsize * sum(meta.numel() for meta in gpt.parameters())
    check_fits(opened.device, "The model's weights", need, "Use a larger device, or precision.dtype=bf16.")

    def allocate(name: str, meta: Tensor) -> Tensor:
        # A standard block would cast its matrices again for each token.
        multiplied = block.layout == STANDARD_LAYOUT and name.startswith("blocks.") and meta.ndim == 2
        dtype = precision.compute if multiplied and precision.parameter == torch.float32 else precision.parameter
        return torch.empty(meta.shape, dtype=dtype, device=device)

    give_memory(gpt.requires_grad_(False), allocate)
    gpt.step.fill_(opened.state.step if opened.state else 0)
    weights = [Weight(name, tuple(values.shape), values, (0,) * values.ndim) for name, values in gpt.named_parameters()]
    model = merged(opened.model, recipe.registry)
    model.check_parameters([weight.name for weight in weights])
    model.load(weights)
    return Network(gpt.eval(), gpt.projection.to(precision.compute), block)
