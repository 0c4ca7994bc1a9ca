"""What layers count over a whole step and all ranks, and the state that follows from it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from turnout.contracts.weight import Weight
from turnout.model.layers import Layer


class Tallying(Layer):
    """A layer that acts between steps, on a statistic that neither the mesh nor the micro-batch can change."""

    tally: Tensor
    """A buffer with this rank's share of the step so far. A block adds to it by returning a `Tally`."""
    combine: ClassVar[Literal["sum", "max"]] = "sum"
    """How the ranks' shares make the total."""

    def advance(self, total: Tensor, weights: Mapping[str, Weight], skipped: Tensor) -> None:
        """Follow a step, unless the 0-dim `skipped` is true. Every rank calls this after the optimizer's update.

        `weights` has this rank's shards of the layer's own parameters, and is empty on another pipeline stage.
        """

    def veto(self) -> Tensor | None:
        """A 0-dim true if this rank's tally shows that the step must be skipped. It is asked before the update."""
        return None

    def state(self) -> Any:
        """JSON values for a checkpoint, alike on every rank, if it has state that is no parameter."""
        return None

    def restore(self, state: Any) -> None:
        """Take up what `state` gave, which may have been in a model with other layers."""

    @classmethod
    def figures(cls, totals: Sequence[Tensor]) -> Mapping[str, Tensor]:
        """0-dim values for the step's metrics, from the totals of all layers of this class."""
        return {}


class Tallies:
    """All such layers of a model, on whichever pipeline stage they run."""

    def __init__(self, model: nn.Module, weights: Sequence[Weight]) -> None:
        held = {weight.name: weight for weight in weights}
        self._layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, Tallying)}
        self._classes = defaultdict[type[Tallying], list[tuple[Tallying, dict[str, Weight]]]](list)
        for path, layer in self._layers.items():
            names = {name: f"{path}.{name}" for name, _ in layer.named_parameters()}
            own = {name: held[full] for name, full in names.items() if full in held}
            self._classes[type(layer)].append((layer, own))

    def vetoed(self, squared_norm: Tensor) -> Tensor:
        """This rank's share of the gradient's squared norm, which a veto makes infinite, so that all ranks skip."""
        for layer in self._layers.values():
            if (veto := layer.veto()) is not None:
                squared_norm = squared_norm.masked_fill(veto, torch.inf)
        return squared_norm

    def state(self) -> dict[str, Any]:
        return {path: state for path, layer in self._layers.items() if (state := layer.state()) is not None}

    def restore(self, states: Mapping[str, Any]) -> None:
        for path in states.keys() & self._layers.keys():
            self._layers[path].restore(states[path])

    def close(self, skipped: Tensor) -> dict[str, Tensor]:
        """End a step, without waiting for the device. Returns its figures, which are alike on every rank."""
        figures: dict[str, Tensor] = {}
        for kind, members in self._classes.items():
            totals = list(_over_ranks([layer.tally for layer, _ in members], kind.combine))
            for (layer, weights), total in zip(members, totals, strict=True):
                layer.advance(total, weights, skipped)
                layer.tally.zero_()
            figures |= kind.figures(totals)
        return figures


def _over_ranks(tallies: Sequence[Tensor], combine: str) -> Iterator[Tensor]:
    flat = torch.cat([tally.flatten() for tally in tallies])
    if dist.is_initialized():
        dist.all_reduce(flat, dist.ReduceOp.MAX if combine == "max" else dist.ReduceOp.SUM)
    for tally, total in zip(tallies, flat.split([tally.numel() for tally in tallies]), strict=True):
        yield total.view_as(tally)
