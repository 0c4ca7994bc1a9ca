"""A parameter as initialization, optimizers and checkpoints see it, on any mesh."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Weight:
    """One rank's box of a stored fp32 parameter: all that initialization, optimizers and checkpoints see."""

    name: str
    shape: tuple[int, ...]
    """Of the whole parameter."""
    values: Tensor
    """The box, as a plain tensor that shares the stored weights' memory. It may be empty."""
    offset: tuple[int, ...]
    """Where the box starts in the whole parameter."""
    owned: bool = True
    """Of the ranks that hold the same box, exactly one owns it: that one counts it and saves it."""
    trainable: bool = True
    """False for a parameter that its module froze. Its gradient is zero, and no optimizer may move it."""

    def part(self, whole: Tensor) -> Tensor:
        """This rank's box of a tensor that has the whole parameter's shape."""
        return whole[tuple(slice(a, a + n) for a, n in zip(self.offset, self.values.shape, strict=True))]

    @property
    def holders(self) -> int:
        """The ranks that run this weight's layer. An optimizer that needs whole tensors can share its work among them.

        All of them must make the same calls of `gather` and `scatter`, with a `holder` from 0 up to this number.
        """
        return 1

    def gather(self, box: Tensor, holder: int) -> Tensor | None:
        """The whole tensor from each rank's box of it, on one holder. The others get None."""
        return box

    def scatter(self, whole: Tensor | None, box: Tensor, holder: int) -> None:
        """Fill each rank's box from the whole tensor that one holder has."""
        box.copy_(cast(Tensor, whole))
