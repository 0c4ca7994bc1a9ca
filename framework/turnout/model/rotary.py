"""The frequencies of rotary positions, with the scalings that lengthen a model's context."""

import math

import torch
from torch import Tensor

from turnout.contracts.shape import ModelShape


def frequencies(shape: ModelShape) -> Tensor:
    """(rotary_dim / 2,) in fp32: the angle that each pair of features gains from one position to the next.

    They are computed on the CPU, since a last-place difference between devices would grow with the position.
    """
    size, scaling = shape.rotary_dim, shape.rope_scaling
    pairs = torch.arange(size // 2, dtype=torch.float32, device="cpu")
    plain: Tensor = 1 / shape.rope_theta ** (2 * pairs / size)
    if scaling is None:
        return plain
    if scaling.original_length is None:
        return plain / scaling.factor
    # Pairs that turn often within the original length keep their frequency, the slowest are scaled, and the rest blend.
    if scaling.type == "llama3":
        turns = scaling.original_length / (2 * math.pi / plain)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    else:
        first, last = (
            size * math.log(scaling.original_length / (2 * math.pi * count)) / (2 * math.log(shape.rope_theta))
            for count in (scaling.beta_fast, scaling.beta_slow)
        )
        first, last = (math.floor(first), math.ceil(last)) if scaling.truncate else (first, last)
        first, last = max(first, 0), min(last, size - 1)
        kept = 1 - (pairs - first) / (last - first or 1e-3)
    kept = kept.clamp(0, 1)
    return (1 - kept) * plain / scaling.factor + kept * plain


def magnitude(shape: ModelShape) -> float:
    """What the rotated features are multiplied by. YaRN sharpens attention so."""
    scaling = shape.rope_scaling
    if scaling is None or scaling.type != "yarn":
        return 1.0
    return scaling.attention_factor or 1 + 0.1 * math.log(scaling.factor)
