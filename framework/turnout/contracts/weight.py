"""A parameter as initialization, optimizers and checkpoints see it, on any mesh."""

from dataclasses import dataclass, field
from typing import cast

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Weight:
    """One rank's shard of a stored fp32 parameter: all that initialization, optimizers and checkpoints see."""

    name: str
    shape: tuple[int, ...]
    """Of the whole parameter."""
    values: Tensor
    """The shard, as a plain tensor that shares the stored weights' memory. It may be empty."""
    offset: tuple[int, ...]
    """Where the shard starts in the whole parameter."""
    owned: bool = True
    """Of the ranks that hold the same shard, exactly one owns it: that one counts it and saves it."""
    trainable: bool = True
    """False for a parameter that its module or the recipe froze. Its gradient is zero, and no optimizer may move it.

    One that the recipe froze may be stored in the narrower dtype that its parameter had on the meta device."""
    stacked: bool = field(default=False, kw_only=True)
    """Whether it is a stack of matrices along its first axis, as the experts of a layer are."""

    def part(self, whole: Tensor) -> Tensor:
        """This rank's shard of a tensor that has the whole parameter's shape."""
        return whole[tuple(slice(a, a + n) for a, n in zip(self.offset, self.values.shape, strict=True))]

    @property
    def holders(self) -> int:
        """The ranks that run this weight's layer. An optimizer that needs whole tensors can share its work among them.

        All of them must make the same calls of `gather` and `scatter`, with a `holder` from 0 up to this number.
        """
        return 1

    def gather(self, shard: Tensor, holder: int) -> Tensor | None:
        """The whole tensor from each rank's shard of it, on one holder. The others get None."""
        return shard

    def scatter(self, whole: Tensor | None, shard: Tensor, holder: int) -> None:
        """Fill each rank's shard from the whole tensor that one holder has."""
        shard.copy_(cast(Tensor, whole))
