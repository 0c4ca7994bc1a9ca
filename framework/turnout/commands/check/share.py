"""One rank's share of a model and of a step, from the values in the mesh's `Layout`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from turnout.contracts.mesh import Layout
from turnout.model.experts import expert_parameters
from turnout.model.gpt import GPT
from turnout.model.tuning import cut_axes
from turnout.training.plan import Plan

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Share:
    """Where sizes do not divide evenly, these are the largest rank's."""

    layout: Layout
    whole: dict[str, Shape]
    """Each parameter of the model."""
    shapes: dict[str, Shape]
    """The same as a pass sees them, with their features and experts divided."""
    stacked: frozenset[str]
    """Those of experts."""
    cut: frozenset[str]
    """Those whose features are divided."""
    frozen: frozenset[str]
    in_base: frozenset[str]
    """Those that checkpoints leave out."""
    dtypes: dict[str, torch.dtype]
    """In which each is stored."""
    embedding: list[str]
    """The parameters before the blocks. This and the next both have tied embeddings."""
    head: list[str]
    blocks: list[list[str]]
    passes: int
    """Micro-batches in a step."""
    samples: int
    """In a micro-batch."""
    length: int
    """The tokens of each sample that a branch of a block sees."""
    gradient: torch.dtype
    """As a backward pass leaves it. One process asks for fp32 where that is what it will add up."""

    @classmethod
    def of(cls, plan: Plan, model: GPT) -> Self:
        layout, precision, split = plan.layout, plan.precision, plan.block.split(plan.shape)
        ways, chunks = layout.feature_shards, layout.sequence_shards
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        cuts = {n: cut_axes(block, split) for n, block in model.blocks.items()} if split and ways > 1 else {}
        axes = {f"blocks.{n}.{name}": axis for n, cut in cuts.items() for name, axis in cut.items()}
        axes |= dict.fromkeys((names[model.tokens.weight], names[model.projection]), 0)
        whole = {name: tuple(parameter.shape) for parameter, name in names.items()}
        shapes = {name: _cut(shape, axes.get(name), ways) for name, shape in whole.items()}
        stacked = frozenset(expert_parameters(model))
        passes = layout.passes(math.ceil(plan.rank_batch / plan.micro_batch))
        return cls(
            layout,
            whole,
            shapes | {name: _cut(shapes[name], 0, layout.expert_shards) for name in stacked},
            stacked,
            frozenset(name for name in whole if shapes[name] != whole[name]),
            frozenset(name for parameter, name in names.items() if not parameter.requires_grad),
            plan.in_base(model),
            {name: parameter.dtype for parameter, name in names.items()},
            [names[embedding.weight] for embedding in model.embeddings],
            [names[p] for p in (*model.norm.parameters(), model.projection)],
            [[names[p] for p in block.parameters()] for block in model.blocks.values()],
            passes,
            math.ceil(plan.rank_batch / passes),
            ways * math.ceil(plan.shape.seq_len / (chunks * ways)),
            torch.float32 if (plan.world.size, precision.reduction) == (1, torch.float32) else precision.parameter,
        )

    @property
    def ways(self) -> int:
        """Into how many parts features are divided."""
        return self.layout.feature_shards

    @property
    def rows(self) -> int:
        """The tokens of each sample in the residual stream."""
        return self.length // self.ways

    def parts(self, name: str) -> int:
        """Among how many ranks a parameter, as a pass sees it, is divided for storage."""
        return self.layout.parameter_shards // (self.layout.expert_shards if name in self.stacked else 1)

    def shard(self, name: str) -> Shape:
        """What a rank stores of a parameter."""
        shape = self.shapes[name]
        return _cut(shape, self.layout.storage_axis(shape) if name in self.stacked else 0, self.parts(name))

    def elements(self, names: Iterable[str]) -> int:
        """Of some parameters, as a pass sees them."""
        return sum(math.prod(self.shapes[name]) for name in names)

    def learning(self, names: Iterable[str]) -> int:
        """The same for those among them that get a gradient."""
        return self.elements(name for name in names if name not in self.frozen)

    def layers(self, place: int) -> list[range]:
        return self.layout.layers(len(self.blocks), place)

    def ends(self, place: int) -> list[str]:
        """The parameters outside the blocks that the rank at this place in the pipeline holds."""
        first, last = place == 0, place == self.layout.stages - 1
        return list(dict.fromkeys([*self.embedding * first, *self.head * last]))

    def held(self, place: int) -> list[str]:
        """All of that rank's parameters."""
        in_blocks = (name for stage in self.layers(place) for layer in stage for name in self.blocks[layer])
        return list(dict.fromkeys([*self.ends(place), *in_blocks]))


def _cut(shape: Shape, axis: int | None, parts: int) -> Shape:
    return tuple(math.ceil(size / parts) if index == axis else size for index, size in enumerate(shape))
