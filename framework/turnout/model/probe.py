"""What a builder's blocks cost, and which of the shape's keys they read, found by running them on a few tokens.

The weights are zeros that take no memory, and projections and attention are counted and not computed. So this
takes milliseconds at any width, and works for code that looks at its values.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from turnout.base import internals
from turnout.contracts.attention import Attention, AttentionBackend
from turnout.contracts.batch import Context, Mask
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.block import BlockBuilder
from turnout.model.experts import experts_in
from turnout.model.gpt import autocast
from turnout.model.initial import give_memory, parameters_on_meta
from turnout.model.kernels import Kernels
from turnout.model.layers import use_kernels
from turnout.model.tuning import Tuning

_LENGTH = 8
_LARGE = 2**24
"""Of blocks with more parameters than this, only the first with each set of them is run."""
_KEYS = frozenset(field.name for field in fields(ModelShape))


class Mixture(NamedTuple):
    """One `Experts` layer."""

    experts: int
    active: int
    """To how many of them a token goes."""
    parameters: int


@dataclass(frozen=True)
class BlockCost:
    parameters: int
    trainable: int
    fixed: int
    """Those that the recipe froze, which are stored only in the dtype in which they are used."""
    flops: int
    """The matmuls of one token's forward and backward pass, with causal attention counted at half."""
    kept: int
    """The bytes that one token leaves for the backward pass, where nothing is fused."""
    mixtures: tuple[Mixture, ...] = ()


def probe_blocks(
    builder: BlockBuilder, shape: ModelShape, precision: Precision, tuning: Tuning
) -> tuple[list[BlockCost], frozenset[str]]:
    """Each layer's cost, and the fields of the shape that any of them read."""
    counter, read = _Counter(shape.seq_len), set[str]()
    costs: dict[object, BlockCost] = {}
    found = []
    blocks = _build(builder, _watched(shape, read), list(map(shape.window_of, range(shape.n_layers))), counter)
    model, kernels = nn.ModuleDict({"blocks": nn.ModuleList(blocks)}), _CountedProjections(count=counter.add)
    use_kernels(model, kernels)
    frozen = {parameter for name, parameter in model.named_parameters() if tuning.freezes(name)}
    with parameters_on_meta():
        tuning.apply(model, precision, kernels)
    for layer, block in enumerate(blocks):
        sizes = tuple((name, p.numel(), p.requires_grad) for name, p in block.named_parameters())
        total, trainable = sum(size for _, size, _ in sizes), sum(size for _, size, learns in sizes if learns)
        fixed = sum(parameter.numel() for parameter in block.parameters() if parameter in frozen)
        if (kind := sizes if total > _LARGE else layer) not in costs:
            mixtures = _watch_experts(block)
            try:
                flops, kept = _per_token(block, shape, precision, counter)
            except Exception:
                # It may need real weights or whole samples. Take each parameter as a matrix's, and each key as read.
                flops, kept = 6 * (total + shape.seq_len * shape.d_model), 64 * shape.d_model
                read |= _KEYS
            costs[kind] = BlockCost(total, trainable, fixed, flops, kept, tuple(mixtures.values()))
        found.append(costs[kind])
    return found, frozenset(read & _KEYS)


def _watch_experts(block: nn.Module) -> dict[nn.Module, Mixture]:
    """What the block's `Experts` layers will have been given, once it has run."""
    seen = {}

    def note(layer: Any, args: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        chosen = named["chosen"] if "chosen" in named else args[1]
        seen[layer] = Mixture(layer.count, chosen.shape[-1], sum(map(Tensor.numel, layer.parameters())))

    for layer in experts_in(block):
        layer.register_forward_pre_hook(note, with_kwargs=True)
    return seen


def _watched(shape: ModelShape, read: set[str]) -> ModelShape:
    class Watched(ModelShape):
        def __getattribute__(self, name: str) -> Any:
            read.update(_KEYS if name == "__dict__" else [name])
            return super().__getattribute__(name)

    watched = Watched(**vars(shape))
    read.clear()
    return watched


def _build(builder: BlockBuilder, shape: ModelShape, windows: list[int | None], counter: "_Counter") -> list[nn.Module]:
    def build() -> list[nn.Module]:
        own = builder.model_copy(deep=True)  # A builder may keep state from layer to layer.
        return [own.build(shape, layer, Attention(counter, layer, window)) for layer, window in enumerate(windows)]

    # Otherwise each parameter is allocated for a moment, and one may be larger than this machine's memory.
    with suppress(Exception), parameters_on_meta(), torch.device("meta"):
        return build()
    with parameters_on_meta():  # Some blocks read the values of their buffers while they are built.
        return build()


def _per_token(block: nn.Module, shape: ModelShape, precision: Precision, counter: "_Counter") -> tuple[int, int]:
    """FLOPs and kept bytes. Taking one sample's from two samples' leaves out what is done to the weights alone."""
    give_memory(block, lambda _, meta: torch.zeros((), dtype=precision.parameter).expand(meta.shape))
    for module in block.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            dtype = precision.buffer if buffer.is_floating_point() else None
            setattr(
                module,
                name,
                (torch.zeros(buffer.shape, dtype=buffer.dtype) if buffer.is_meta else buffer).to(dtype=dtype),
            )
    length = min(_LENGTH, shape.seq_len)
    (flops, kept), (more_flops, more_kept) = (
        _run(block, (n, length, shape.d_model), precision, counter) for n in (1, 2)
    )
    return (more_flops - flops) // length, (more_kept - kept) // length


def _run(block: nn.Module, size: tuple[int, int, int], precision: Precision, counter: "_Counter") -> tuple[int, int]:
    x = torch.ones(size, dtype=precision.residual, requires_grad=True)
    positions = torch.arange(size[1]).repeat(size[0], 1)
    context = Context(positions, positions, Mask(), precision.compute, positions[:, 0].clone())
    context = replace(context, tokens=positions * 0, step=torch.tensor(1), embedding=x, labeled=positions >= 0)
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    counter.flops, hooks = 0, torch.autograd.graph.saved_tensors_hooks(keep, lambda _: x)
    with (
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        autocast(precision, "cpu"),
        hooks,
        _Matmuls(counter.add),
    ):
        block(x, context)
    return counter.flops, sum(storage.nbytes() for storage in kept.values())


class _Counter(AttentionBackend):
    """Adds up FLOPs, and stands in for attention over whole samples."""

    name, takes_windows = "counted", True

    def __init__(self, seq_len: int) -> None:
        self.flops, self._seq_len = 0, seq_len

    def add(self, flops: int) -> None:
        self.flops += flops

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        reach = min(mask.window or self._seq_len, self._seq_len)
        self.add(6 * query.numel() * (2 * reach - reach * reach // self._seq_len))
        return torch.ones_like(query), torch.zeros(query.shape[:3]).mT

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor, Tensor]:
        return query, key, value


class _CountedProjections(Kernels):
    count: Callable[[int], None]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self.count((6 if weight.requires_grad else 4) * x.numel() * len(weight))
        x = x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x
        # The square keeps the input for the backward pass, as a projection that learns would.
        column = (x * x if weight.requires_grad else x)[..., :1]
        return column.expand(*x.shape[:-1], len(weight)).clone(memory_format=torch.contiguous_format)

    def grouped_linear(self, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return self.linear(rows, weight[0])


class _Matmuls(internals.OperatorMode):
    """Counts the matmuls that a block does outside its projections. Each is done twice more in the backward pass."""

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__()
        self._count = count

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, aten = operator(*args, **kwargs or {}), torch.ops.aten
        if operator.overloadpacket in (aten.mm, aten.bmm, aten.mv, internals.grouped_mm):
            self._count(6 * result.numel() * args[0].shape[-1])
        elif operator.overloadpacket in (aten.addmm, aten.addmm_, aten.baddbmm):
            self._count(6 * result.numel() * args[1].shape[-1])
        elif operator.overloadpacket is aten.convolution:
            self._count(6 * result.numel() * math.prod(args[1].shape[1:]))
        return result
