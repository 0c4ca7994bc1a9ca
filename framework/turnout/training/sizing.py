"""How many samples fit in one forward pass, counted from the model's shape with room to spare.

Every launch makes this count, so it traces nothing. `turnout check` takes the micro-batch from here too, and then
traces what that really needs.
"""

import math

from turnout.base.hardware import Device
from turnout.contracts.mesh import Layout
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape

_USABLE = {"cpu": 0.5, "cuda": 0.85}
"""The share of a device's memory to plan for. A CPU has other programs to run, and a checkpoint's copy to hold."""
_LOSS_WORKSPACE = 4 * 2**30
"""What a loss that takes its logits in chunks may need for one. A small device gives it a quarter."""
_BYTES_PER_WEIGHT = 4 + 4 + 8
"""The fp32 weight, its gradient, and two moments."""


def state_bytes(shape: ModelShape, layout: Layout, precision: Precision) -> int:
    """One rank's weights, gradients and optimizer state, with the working copies that a pass makes of them."""
    tables = shape.matrix_weights - shape.n_layers * shape.layer_weights
    weights = tables + math.ceil(shape.n_layers / layout.stages) * shape.layer_weights
    in_use = tables + 2 * shape.layer_weights
    stored = weights * _BYTES_PER_WEIGHT // layout.parameter_shards
    gathered = (weights if layout.keeps_gathered else in_use) * (precision.parameter.itemsize + 4)
    return (stored + gathered + in_use * (4 + precision.reduction.itemsize)) // layout.feature_shards


def pipeline_bytes(shape: ModelShape, layout: Layout, precision: Precision, samples: int) -> int:
    """A pipeline's schedule has a buffer for all that a rank receives in a step, whatever the micro-batch."""
    stream = samples * shape.seq_len * shape.d_model * precision.residual.itemsize
    edges = 2 * layout.stages_per_rank if layout.stages > 1 else 0
    return edges * stream // (layout.sequence_shards * layout.feature_shards)


def sample_bytes(shape: ModelShape, layout: Layout, precision: Precision, *, recompute: bool, logits: bool) -> int:
    """The activations that one sample costs one rank, in a block that fuses nothing."""
    narrow = precision.compute.itemsize
    layer = (4 * 4 + 10 * narrow) * shape.d_model + (4 + (3 if shape.mlp == "swiglu" else 1) * narrow) * shape.d_mlp
    kept = precision.residual.itemsize * shape.d_model if recompute else layer
    others_keys = 6 * narrow * shape.n_kv_heads * shape.head_dim * (layout.sequence_shards - 1)
    # A pipeline's first stage has a micro-batch in flight for each stage, and up to twice that when interleaved.
    layers = shape.n_layers * min(2, layout.stages_per_rank)
    token = layers * kept + 2 * layer + others_keys + (14 * shape.vocab_size if logits else 0)
    return token * shape.seq_len // (layout.sequence_shards * layout.feature_shards)


def fitting_samples(device: Device, state: int, sample: int) -> int:
    """At least one sample, and as many more as fit beside the state."""
    room = int(device.memory * _USABLE[device.type]) - min(_LOSS_WORKSPACE, device.memory // 4)
    return max(1, (room - state) // sample)
