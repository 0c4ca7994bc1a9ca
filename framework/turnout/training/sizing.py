"""The memory that a model needs on one rank, counted from its blocks with room to spare.

Every launch makes this count, so it takes milliseconds. `turnout check` takes the micro-batch from here too, and then
traces what that really needs.
"""

import math
from dataclasses import dataclass
from typing import Literal

from turnout.base.errors import UserError
from turnout.base.hardware import Device
from turnout.base.units import size
from turnout.contracts.mesh import Layout
from turnout.contracts.precision import Precision
from turnout.model.cost import ModelCost
from turnout.model.probe import BlockCost
from turnout.model.tuning import used_dtype

_Kind = Literal["parameters", "trainable", "fixed"]
_USABLE = {"cpu": 0.5, "cuda": 0.85}
"""The share of a device's memory to plan for. A CPU has other programs to run, and a checkpoint's copy to hold."""
_LOSS_WORKSPACE = 4 * 2**30
"""What a loss that takes its logits in chunks may need for one. A small device gives it a quarter."""
_CPU_ACTIVATIONS = 2**30
"""What a CPU may always spend on activations. Beyond it, they get no more than the state has."""
_FP32 = 4
_BYTES_TO_LEARN = 3 * _FP32
"""A weight's gradient and two moments."""
_BYTES_PER_LOGIT = 14
_SPARE = 1.25
"""For the gaps that an allocator leaves between activations."""


@dataclass(frozen=True)
class Footprint:
    """Each method gives bytes."""

    cost: ModelCost
    layout: Layout
    precision: Precision

    def weights(self) -> int:
        """The stored weights, with the working copies that a pass makes of them."""
        narrow, layout = self.precision.parameter.itemsize, self.layout
        fixed = self._held("fixed")
        wide, alone = self._held("parameters") - fixed, math.prod(layout.axes.values()) == 1
        stored = _FP32 * wide + used_dtype(2, self.precision).itemsize * fixed
        copied = wide if alone else self._gathered("parameters")
        copies = 0 if (narrow, layout.parameter_shards) == (_FP32, 1) else narrow * copied
        return (stored // layout.parameter_shards + copies) // layout.feature_shards

    def state(self) -> int:
        """Those, the gradients and the optimizer's state."""
        stored = _BYTES_TO_LEARN * self._held("trainable") // self.layout.parameter_shards
        whole = _FP32 * self._gathered("trainable")
        passing = (_FP32 + self.precision.reduction.itemsize) * self._in_use("trainable")
        quantized = 2 * self._gathered("parameters") if self.precision.matmul else 0  # With their transposes.
        return self.weights() + (stored + whole + passing + quantized) // self.layout.feature_shards

    def pipeline(self, samples: int) -> int:
        """A pipeline's schedule has a buffer for all that a rank receives in a step, whatever the micro-batch."""
        edges = 2 * self.layout.stages_per_rank if self.layout.stages > 1 else 0
        return self._of_sample(edges * samples * self.cost.carried_width * self.precision.residual.itemsize)

    def sample(self, *, recompute: bool, logits: bool) -> int:
        """The activations of one sample."""
        shape, layout = self.cost.shape, self.layout
        layers = [int(_SPARE * block.kept) for block in self.cost.blocks]
        kept = len(layers) * shape.d_model * self.precision.residual.itemsize if recompute else sum(layers)
        others_keys = (
            6 * self.precision.compute.itemsize * shape.n_kv_heads * shape.head_dim * (layout.sequence_shards - 1)
        )
        # A pipeline's first stage has a micro-batch in flight for each stage, and up to twice that when interleaved.
        token = kept * min(2, layout.stages_per_rank) + 2 * max(layers) + others_keys
        return self._of_sample(token + (_BYTES_PER_LOGIT * shape.vocab_size if logits else 0))

    def _of_sample(self, token: int) -> int:
        return token * self.cost.shape.seq_len // (self.layout.sequence_shards * self.layout.feature_shards)

    def _held(self, kind: _Kind, expert_shards: int = 1) -> int:
        """The parameters of the pipeline stage that has most, at most."""
        sizes = sorted(_count(block, kind, expert_shards) for block in self.cost.blocks)
        return _count(self.cost.embeddings, kind) + sum(sizes[-math.ceil(len(sizes) / self.layout.stages) :])

    def _in_use(self, kind: _Kind) -> int:
        largest = max(_count(block, kind, self.layout.expert_shards) for block in self.cost.blocks)
        return _count(self.cost.embeddings, kind) + 2 * largest

    def _gathered(self, kind: _Kind) -> int:
        held = self._held(kind, self.layout.expert_shards)
        return held if self.layout.keeps_gathered else min(held, self._in_use(kind))


def _count(part: BlockCost, kind: _Kind, expert_shards: int = 1) -> int:
    """Its parameters of a kind, less their share of the experts that other ranks compute."""
    elsewhere = sum(mixture.parameters for mixture in part.mixtures) * (1 - 1 / expert_shards)
    return int(getattr(part, kind) * (1 - elsewhere / max(1, part.parameters)))


def usable_memory(device: Device) -> int:
    """The bytes to plan for, for the state and the activations."""
    return int(device.memory * _USABLE[device.type]) - min(_LOSS_WORKSPACE, device.memory // 4)


def fitting_samples(device: Device, state: int, sample: int) -> int:
    """At least one sample, and as many more as fit beside the state."""
    room = usable_memory(device) - state
    if device.type == "cpu":
        # A larger micro-batch saves a CPU only passes over the state, and so gains little where that is small.
        room = min(room, max(state, _CPU_ACTIVATIONS))
    return max(1, room // max(1, sample))


def check_fits(device: Device, subject: str, need: int, remedy: str, slack: float = 1.0) -> None:
    """Refuse what cannot fit, before the machine starts to swap. `slack` allows for a count that has room to spare."""
    if need > slack * device.memory:
        raise UserError(
            f"{subject} need about {size(need)} on each rank, and this one has {size(device.memory)}. {remedy}"
        )
