"""A block gets the model's shape, its layer and an attention function. It knows nothing about meshes."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from turnout.base.hardware import Device
from turnout.contracts.attention import Attention, AttentionBackend
from turnout.contracts.resolvable import Resolvable
from turnout.contracts.shape import ModelShape
from turnout.model.attention import TorchAttention
from turnout.model.layers import Dropout, Norm

STANDARD_LAYOUT = "standard"
"""The parameter names and meaning of the built-in blocks, which import and export understand."""

Recorder = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
"""Runs a step without autograd, and gives a faster function that repeats its operations on the same memory.

As with a CUDA graph, the tensors' values may change between repeats, and whatever the host decided may not.
"""


@dataclass(frozen=True)
class Split:
    """How a block divides among tensor-parallel ranks, as data.

    Between its branches a block sees a part of the sequence. Inside a branch it sees all of the sequence
    and a part of the features, so it must take head counts and widths from its tensors.
    """

    branches: tuple[str, ...]
    """Submodules that map their first argument, (batch, length, d_model), to a partial sum of that shape."""
    axes: dict[str, int]
    """The axis along which each divided parameter is cut. All other parameters are replicated."""
    units: dict[str, int] = field(default_factory=dict)
    """The counts that the number of ranks must divide, by the recipe key that sets them."""


class BlockBuilder(Resolvable):
    """The contract of the `block` kind. Only `build` is required."""

    layout: ClassVar[str | None] = None
    """`STANDARD_LAYOUT` promises the standard block's parameters and mathematics, for import and export."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A class that builds another module does not inherit a promise about its parent's."""
        super().__init_subclass__(**options)
        if "build" in vars(cls) and "layout" not in vars(cls):
            cls.layout = None

    @abstractmethod
    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        """A module that maps `(x, context)` to a new `x` of the same (batch, rows, d_model) shape and dtype."""

    def prefers_compile(self, device: Device) -> bool:
        """Whether compiling each block pays, which decides `train.compile: auto`."""
        return device.type == "cuda"

    def attention_backend(self) -> AttentionBackend:
        """The back end of the attention function that `build` gets."""
        return TorchAttention()

    def split(self, shape: ModelShape) -> Split | None:
        """How the block divides under tensor parallelism, if it can."""
        return None

    def dropout(self, rate: float, site: int) -> Dropout:
        """The dropout on the embedding, at site 0. Layer `n` has sites `2n + 1` and `2n + 2`.

        This and the methods below let kernels serve the shell as well.
        """
        return Dropout(rate, site)

    def norm(self, shape: ModelShape) -> Norm:
        """The norm after the last block."""
        return Norm(shape)

    def linear(self) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
        """The product, like `F.linear`, with which generation computes logits."""
        return F.linear

    def recorder(self) -> Recorder | None:
        """How generation on a CPU replays a token, if it can. It is asked only under `STANDARD_LAYOUT`."""
        return None
