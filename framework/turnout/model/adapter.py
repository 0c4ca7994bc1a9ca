"""The contract of the `adapter` kind: a few new parameters that change what a frozen projection computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from turnout.base.errors import UserError
from turnout.contracts.batch import Context
from turnout.contracts.options import Auto, Options, Patterns
from turnout.model.kernels import DropoutSite, Projection
from turnout.model.layers import Dropout, Layer
from turnout.model.random import named_key


@dataclass(frozen=True)
class ProjectionPart:
    """Some outputs of a projection: of each `period` of them, `size` from `first` on."""

    name: str
    """`query`, `key` or `value` in a packed projection. It is empty where the part is all of the projection."""
    outputs: int
    first: int = 0
    size: int = 1
    period: int = 1

    def spread(self, rows: Tensor) -> Tensor:
        """(the part's outputs, width) to (the projection's outputs, width), with zeros for the other parts.

        Under tensor parallelism both are this rank's.
        """
        if self.size == self.period:
            return rows
        around = (0, 0, self.first, self.period - self.first - self.size)
        return F.pad(rows.unflatten(0, (-1, self.size)), around).flatten(0, 1)


@dataclass(frozen=True)
class Target:
    """A projection to adapt, at the sizes of the whole model."""

    name: str
    """Such as `blocks.3.attention.qkv`."""
    inputs: int
    outputs: int
    bias: bool
    parts: tuple[ProjectionPart, ...]
    """Those that the recipe chose. An adapter leaves any other outputs as they are."""
    experts: int | None = None
    """If it is the stack of projections in an `Experts` layer, their number. Only `adapts_experts` brings such."""

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.outputs, self.inputs) if self.experts is None else (self.experts, self.outputs, self.inputs)


class LowRank(NamedTuple):
    """`scale * b @ a` is added to the weight of one part."""

    part: ProjectionPart
    a: Tensor
    """(rank, inputs)"""
    b: Tensor
    """(the part's outputs, rank)"""
    scale: float


class Adapter(Layer, ABC):
    """One projection's new parameters. They are named `PROJECTION.adapter.*`, and start as `initial` says."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    @abstractmethod
    def forward(self, project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """(..., inputs) to (..., outputs). `project` is the frozen projection, and at first this must equal it."""

    def grouped(self, project: Callable[[Tensor, Tensor], Tensor], rows: Tensor, ends: Tensor) -> Tensor:
        """As `forward`, for a target that has experts. The arguments are those of `GroupedLinear`."""
        raise NotImplementedError

    @abstractmethod
    def merge(self, projection: Projection) -> Projection:
        """The whole fp32 projection that computes alone what this one does with the adapter, without dropout."""

    def split(self, axis: int) -> Mapping[str, int] | None:
        """The axis at which to cut each divided parameter, when tensor parallelism cuts the weight at `axis`.

        That is 0 for its outputs and 1 for its inputs, or 1 and 2 with experts.
        None means that the adapter cannot be divided so.
        """
        return None

    def low_rank(self) -> Sequence[LowRank] | None:
        """The change as low-rank updates, if it is that. `turnout export --adapter` writes them for PEFT."""
        return None


class AdapterBuilder(Options):
    """The contract of the `adapter` kind. The model's own parameters are frozen."""

    targets: Annotated[Patterns, Field(min_length=1)] = ("*",)
    """Patterns of the projections to adapt, such as `query`, `value`, `mlp` or `blocks.1?`. By default, all."""
    also_train: Auto | Patterns = "auto"
    """Patterns of the model's own parameters that learn too. `auto` is the embeddings if the tokenizer gains ids."""

    adapts_experts: ClassVar[bool] = False
    """Whether it takes the projections of experts. The first axis of each parameter must then go over them."""

    @abstractmethod
    def build(self, target: Target) -> Adapter:
        """The adapter of one projection."""


class InputDropout(Dropout):
    """Dropout on a projection's input, for an adapter. Its masks are the same on every mesh.

    A projection is called without a context, so the core lends this layer its block's for the length of the call.
    """

    context: Context | None = None
    first_feature = 0
    """Where this rank's features start, if tensor parallelism divides the inputs."""

    def __init__(self, rate: float, target: Target) -> None:
        super().__init__(rate, site=named_key(0, target.name) >> 1)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        """(batch, length, inputs) to the same shape and dtype."""
        if (context := context or self.context) is None:
            raise UserError("adapter.dropout: the block runs a projection outside its forward pass. Set it to 0.")
        if context.keys is None:
            return x
        positions = context.positions if x.shape[:2] == context.positions.shape else context.stream_positions
        if x.shape[:-1] != positions.shape:
            raise UserError(
                f"adapter.dropout: the block gives a projection a {list(x.shape)} input, and a mask needs a row for "
                "each token. Set it to 0, or leave that projection out of adapter.targets."
            )
        site, first = DropoutSite(context.keys, positions, self.site, self.rate), self.first_feature
        return self.kernels.dropout(F.pad(x, (first, 0)), site)[..., first:] if first else self.kernels.dropout(x, site)
