"""The values that a block and its builder hand to the core."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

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
    """Submodules that map their first argument, (batch, length, d_model), to a partial sum of that shape.

    A projection in one whose inputs are divided adds its bias on one rank only. A branch may return an `Output`."""
    axes: dict[str, int]
    """The axis along which each divided parameter is cut, in the layers that have it. All others are replicated."""
    units: dict[str, int] = field(default_factory=dict)
    """The counts that the number of ranks must divide, by the recipe key that sets them."""


class Tally(NamedTuple):
    """A figure that is no mean over tokens. The core adds `amount` to the `tally` of a `Tallying` layer.

    A block cannot do that itself, since recomputation would do it twice.
    """

    tally: Tensor
    amount: Tensor


class Output(NamedTuple):
    """What a block or a loss may return in place of its tensor, to add named terms.

    Each term has a value for each token: (batch, rows) from a block, and (tokens,) from a loss. The core sums each name
    over layers and over the tokens that have a label, divides by the step's count of those, and records that in the
    metrics. Every step must give the same names.
    """

    x: Tensor
    losses: Mapping[str, Tensor] | None = None
    """Terms that are added to the objective. `loss` in the metrics stays cross-entropy."""
    figures: Mapping[str, Tensor | Tally] | None = None
    """Terms that are only recorded."""


def on_tensor(returned: Tensor | Output, function: Callable[[Tensor], Tensor]) -> Tensor | Output:
    """Apply a function to what a branch returned, and keep any terms."""
    return returned._replace(x=function(returned.x)) if isinstance(returned, Output) else function(returned)
