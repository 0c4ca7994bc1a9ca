"""The contract of the `block` kind. A block gets the model's shape, its layer and an attention function."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from pydantic import PrivateAttr
from torch import Tensor, nn

from turnout.base.hardware import Device
from turnout.contracts.attention import Attention, AttentionBackend
from turnout.contracts.block import STANDARD_LAYOUT, Recorder, Split
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.attention import TorchAttention
from turnout.model.kernels import Kernels
from turnout.model.layers import Dropout, Norm
from turnout.model.selection import Select, WithKernels


class BlockBuilder(WithKernels):
    """The contract of the `block` kind. Only `build` is required."""

    attention: str = "auto"
    """The kernels whose attention to use, such as `torch` or `xformers`. `auto` follows `kernels`."""

    layout: ClassVar[str | None] = None
    """`STANDARD_LAYOUT` promises the standard block's parameters and mathematics, for import and export."""
    static: ClassVar[bool] = False
    """Promises, as the standard layout does, the same operations for each token, so generation can replay them."""
    reads_embedding: ClassVar[bool] = False
    """Whether the block gets `context.embedding`, which a pipeline then carries from stage to stage."""
    operations: ClassVar[tuple[str, ...]] = ("linear", "norm", "add_norm", "activate", "rope")
    kernel_options = ("kernels", "attention")
    _attention: Kernels | None = PrivateAttr(None)

    def __init_subclass__(cls, **options: Any) -> None:
        """A class that builds another module does not inherit a promise about its parent's."""
        super().__init_subclass__(**options)
        if "build" in vars(cls) and "layout" not in vars(cls):
            cls.layout = None
        if "build" in vars(cls) and "static" not in vars(cls):
            cls.static = False

    @property
    def is_static(self) -> bool:
        """Whether it makes either promise."""
        return self.static or self.layout == STANDARD_LAYOUT

    @abstractmethod
    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        """A module that maps `(x, context)` to a new `x` of the same (batch, rows, d_model) shape and dtype.

        It may return an `Output` instead. Its public layers and `nn.Linear` modules run on the recipe's kernels.
        """

    def prefers_compile(self, device: Device) -> bool:
        """Whether compiling each block pays, which decides `train.compile: auto`."""
        return device.type == "cuda"

    def attention_backend(self) -> AttentionBackend:
        """The back end of the attention function that `build` gets."""
        return (self._attention or self.runs_on).attention_backend()

    def split(self, shape: ModelShape) -> Split | None:
        """How the block divides under tensor parallelism, if it can."""
        return None

    def mathematics(self, shape: ModelShape) -> dict[str, Any] | None:
        """The values that decide its parameters and logits, if some options bear only on training or mean the same.

        Import and export then compare these, and take any `model` key among them from here and not from the shape.
        """
        return None

    def remarks(self) -> Sequence[str]:
        """What a user should know of these options when a run starts."""
        return ()

    def logit_cap(self) -> float | None:
        """A soft bound on the model's logits, `cap * tanh(logits / cap)`, in training, evaluation and generation."""
        return None

    def dropout(self, rate: float, site: int) -> Dropout:
        """The dropout on the embedding, at site 0. Layer `n` has sites `2n + 1` and `2n + 2`."""
        return Dropout(rate, site)

    def norm(self, shape: ModelShape) -> Norm:
        """The norm after the last block."""
        return Norm(shape)

    def linear(self) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
        """The matmul, like `F.linear`, with which generation computes logits."""
        return self.runs_on.linear

    def recorder(self) -> Recorder | None:
        """How generation on a CPU replays a token, if it can. It is asked only if the block `is_static`."""
        return self.runs_on.recorder()

    def with_kernels(self, select: Select, precision: Precision) -> Self:
        chosen = super().with_kernels(select, precision)
        chosen._attention = None if self.attention.lower() == "auto" else select("attention", precision).kernels
        # The record says what ran. Kernels' own attention has no other name than `auto`.
        plain = self.attention.lower() == "auto" and type(chosen.attention_backend()) is TorchAttention
        return chosen.model_copy(update={"attention": TorchAttention.name}) if plain else chosen

    def kernels_in_use(self) -> dict[str, str]:
        in_use, backend = super().kernels_in_use(), self.attention_backend().name
        return {"attention": in_use["linear"] if backend == self.kernels else backend} | in_use
