"""A trained model in the memory of one device, for generation."""

import torch

from turnout.commands.opening import Opened, check_fits
from turnout.contracts.block import STANDARD_LAYOUT
from turnout.contracts.weight import Weight
from turnout.model.generation.decoding import Network
from turnout.model.generation.kv_cache import DecodingAttention
from turnout.model.initial import model_on_meta


def load_network(opened: Opened) -> Network:
    recipe, device = opened.recipe, opened.device.torch
    precision = recipe.precision.options.build(opened.device)
    remedy = "Use a larger device, or precision.dtype=bf16."
    check_fits(opened.device, opened.shape.matrix_weights, precision.parameter.itemsize, remedy)
    block = recipe.block.options.resolve(opened.device, precision)
    attention = DecodingAttention(block.attention_backend())
    gpt = model_on_meta(opened.shape, precision, block, attention, recipe.loss.options, device, recipe.settings.seed)
    boxes = []
    for name, meta in gpt.named_parameters():
        # A standard block would cast its matrices again for each token.
        multiplied = block.layout == STANDARD_LAYOUT and name.startswith("blocks.") and meta.ndim == 2
        dtype = precision.compute if multiplied and precision.parameter == torch.float32 else precision.parameter
        values = torch.empty(meta.shape, dtype=dtype, device=device)
        torch.utils.swap_tensors(meta, torch.nn.Parameter(values, requires_grad=False))
        boxes.append(Weight(name, tuple(meta.shape), meta, (0,) * meta.ndim))
    opened.model.check_parameters([box.name for box in boxes])
    opened.model.load(boxes)
    return Network(gpt.eval(), gpt.projection.to(precision.compute), block)
