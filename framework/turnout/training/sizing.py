"""How many samples fit in one forward pass, counted from the model's shape with room to spare."""

from turnout.contracts.mesh import Layout
from turnout.contracts.precision import Precision
from turnout.hardware import Device
from turnout.model.shape import ModelShape

_USABLE = {"cpu": 0.5, "cuda": 0.85}
"""The share of a device's memory to plan for. A CPU has other programs to run, and a checkpoint's copy to hold."""
_BYTES_PER_WEIGHT = 4 + 4 + 8
"""The fp32 weight, its gradient, and two moments."""


def state_bytes(shape: ModelShape, layout: Layout, precision: Precision) -> int:
    """One rank's weights, gradients and optimizer state, with the working copies that a pass makes of them."""
    weights = shape.matrix_weights // (layout.parameter_shards * layout.feature_shards * layout.stages)
    gathered = (shape.vocab_size * shape.d_model + 2 * shape.layer_weights) // layout.feature_shards
    working = weights if layout.parameter_shards == 1 else gathered
    return weights * _BYTES_PER_WEIGHT + working * (2 * precision.parameter.itemsize + precision.reduction.itemsize)


def sample_bytes(shape: ModelShape, layout: Layout, precision: Precision, *, recompute: bool, logits: bool) -> int:
    """The activations that one sample costs one rank, in a block that fuses nothing."""
    hidden = (4 if shape.mlp == "swiglu" else 2) * shape.d_mlp
    layer = 3 * 4 * shape.d_model + precision.compute.itemsize * (8 * shape.d_model + hidden)
    kept = precision.residual.itemsize * shape.d_model if recompute else layer
    # A pipeline's first stage has a micro-batch in flight for each stage, so its share is not divided by them.
    token = shape.n_layers * kept + 2 * layer + (14 * shape.vocab_size if logits else 0)
    return token * shape.seq_len // (layout.sequence_shards * layout.feature_shards)


def fitting_samples(device: Device, state: int, sample: int) -> int:
    """At least one sample, and as many more as fit beside the state."""
    return max(1, (int(device.memory * _USABLE[device.type]) - state) // sample)
