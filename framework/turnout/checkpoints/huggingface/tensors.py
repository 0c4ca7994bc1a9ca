"""Where each tensor of a Transformers model lies in a model's parameters."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from turnout.base.errors import UserError
from turnout.base.hardware import find_device
from turnout.checkpoints.huggingface.config import Described
from turnout.contracts.architecture import Architecture
from turnout.contracts.attention import Attention
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.contracts.weight import Weight
from turnout.model.attention import TorchAttention
from turnout.model.block import BlockBuilder
from turnout.model.initial import parameters_on_meta
from turnout.model.layers import Norm

Size = tuple[int, ...]

_EXPERT = "{expert}"


@dataclass(frozen=True)
class Rows:
    """Some rows of one of our parameters."""

    parameter: str | None
    """None for a bias that our model does not have, which is therefore zero."""
    parameter_shape: Size
    runs: tuple[range, ...]
    """In the order in which the tensor has them."""
    expert: int | None = None
    """If the parameter is a stack of matrices, the one whose rows these are."""

    @property
    def row_shape(self) -> Size:
        return self.parameter_shape[1 if self.expert is None else 2 :]

    def within(self, shard: Weight) -> Weight | None:
        """The part of a shard whose first axis goes over these rows, if it has one."""
        if self.expert is None:
            return shard
        if not 0 <= (index := self.expert - shard.offset[0]) < len(shard.values):
            return None
        return Weight(shard.name, shard.shape[1:], shard.values[index], shard.offset[1:])

    def shard(self, values: Tensor, first: int) -> Weight:
        """The shard of the parameter that is these rows, from the row `first` on."""
        assert self.parameter is not None
        offset = (first, *(0 for _ in self.row_shape))
        if self.expert is None:
            return Weight(self.parameter, self.parameter_shape, values, offset)
        return Weight(self.parameter, self.parameter_shape, values[None], (self.expert, *offset))


@dataclass(frozen=True)
class Link:
    """One of Transformers' tensors, as the rows that it joins."""

    name: str
    parts: tuple[Rows, ...]
    transposed: bool = False

    @property
    def shape(self) -> Size:
        shape = (sum(len(run) for part in self.parts for run in part.runs), *self.parts[0].row_shape)
        return shape[::-1] if self.transposed else shape

    def overlaps(self, parameter: str, rows: range) -> Iterator[tuple[slice, slice]]:
        """For each stretch of a parameter's rows that the tensor has: its place among them, and in the tensor."""
        passed = 0
        for part in self.parts:
            for run in part.runs:
                start, stop = max(run.start, rows.start), min(run.stop, rows.stop)
                if part.parameter == parameter and start < stop:
                    shift = passed - run.start
                    yield slice(start - rows.start, stop - rows.start), slice(start + shift, stop + shift)
                passed += len(run)


def link_tensors(described: Described, shape: ModelShape | None = None) -> list[Link]:
    """Every tensor of the described model, the token embedding first and any head last.

    They lie in the parameters of a model of this `shape`, which may have fewer biases and key and value heads.
    """
    architecture, builder, shape = described.architecture, described.block.options, shape or described.shape
    stored, absent = _parameters(builder, described.shape)
    ours = stored if shape == described.shape else _parameters(builder, shape)[0]
    members = defaultdict(list)
    for name in (stored := stored | absent):
        members[name].append(name)
        members[name.rpartition(".")[0]].append(name)

    tensors, unplaced = defaultdict(list), set(stored)
    for path, part, theirs, transposed in _modules(architecture, shape.n_layers):
        for name in members[path]:
            size, holder = (ours[name], shape) if name in ours else (stored[name], described.shape)
            packed = part is not None or size != stored[name]
            tensor = theirs + name.removeprefix(path)
            if _EXPERT in theirs:
                for expert in range(size[0]):
                    rows = Rows(name, size, (range(size[1]),), expert)
                    tensors[tensor.replace(_EXPERT, str(expert)), transposed].append(rows)
            else:
                runs = _head_rows(holder, described.shape.n_kv_heads, part) if packed else (range(size[0]),)
                tensors[tensor, transposed].append(Rows(name if name in ours else None, size, runs))
            unplaced.discard(name)
    if unplaced:
        raise UserError(
            f"The architecture {architecture.model_type} has no name for the parameter {min(unplaced)}. "
            "Add its module to `layer_names`."
        )
    return [Link(name, tuple(parts), transposed) for (name, transposed), parts in tensors.items()]


def _modules(architecture: Architecture, n_layers: int) -> Iterator[tuple[str, str | None, str, bool]]:
    """Our name, any part of a packed projection, Transformers' name, and whether its matrix is transposed."""
    trunk, names = architecture.trunk, architecture.names
    yield from ((ours, None, f"{trunk}.{names[ours]}", False) for ours in ("tokens", "positions") if ours in names)
    for layer in range(n_layers):
        for ours, theirs in architecture.layer_names.items():
            path, _, part = ours.removesuffix("]").partition("[")
            name = f"{trunk}.{architecture.layers}.{layer}.{theirs}"
            yield f"blocks.{layer}.{path}", part or None, name, architecture.transposed
    yield "norm", None, f"{trunk}.{names['norm']}", False
    yield "output", None, architecture.head, False


def _parameters(builder: BlockBuilder, shape: ModelShape) -> tuple[dict[str, Size], dict[str, Size]]:
    """The size of each of a model's parameters, and of each bias that a LayerNorm has only in Transformers."""
    builder = builder.model_copy(deep=True).resolve(find_device("cpu"), Precision())

    def build(layer: int) -> nn.Module:
        attention = Attention(TorchAttention(), layer, shape.window_of(layer))
        # Otherwise each parameter is allocated for a moment, and one may be larger than this machine's memory.
        with suppress(Exception), parameters_on_meta(), torch.device("meta"):
            return builder.build(shape, layer, attention)
        with parameters_on_meta():  # Some blocks read the values of their buffers while they are built.
            return builder.build(shape, layer, attention)

    model = nn.ModuleDict({"blocks": nn.ModuleList(map(build, range(shape.n_layers))), "norm": builder.norm(shape)})
    rows = {"tokens": shape.vocab_size, "output": 0 if shape.tie_embeddings else shape.vocab_size}
    rows["positions"] = shape.max_positions if shape.positions == "learned" else 0
    sizes: dict[str, Size] = {f"{name}.weight": (count, shape.d_model) for name, count in rows.items() if count}
    sizes |= {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    if () in sizes.values():
        raise UserError("block: a parameter that is imported or exported needs an axis. Give it the shape (1,).")
    norms = {name: module for name, module in model.named_modules() if isinstance(module, Norm)}
    return sizes, {f"{name}.bias": (norm.width,) for name, norm in norms.items() if not norm.rms and norm.bias is None}


def _head_rows(shape: ModelShape, kv_heads: int, part: str | None) -> tuple[range, ...]:
    """The rows of a packed projection, as `unpack` reads it, that give one part or all three for so many key heads.

    Where those are more than the shape has, each key and value head comes several times.
    """
    size, share = shape.head_dim, shape.n_heads // kv_heads
    runs: list[range] = []
    for first_head in range(0, shape.n_heads, share):
        group, member = divmod(first_head, shape.group)
        start = group * (shape.group + 2) * size
        query, key = start + member * size, start + shape.group * size
        parts = {
            "query": range(query, query + share * size),
            "key": range(key, key + size),
            "value": range(key + size, key + 2 * size),
        }
        runs += parts.values() if part is None else [parts[part]]
    return tuple(runs)
