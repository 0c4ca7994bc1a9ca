"""What a run trains: the adapters that its model gains, and the parameters that stay as they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn

from turnout.base.errors import UserError
from turnout.contracts.batch import Context
from turnout.contracts.block import Output, Split
from turnout.contracts.precision import Precision
from turnout.model.adapter import Adapter, AdapterBuilder, InputDropout, ProjectionPart, Target
from turnout.model.experts import GroupedLinear
from turnout.model.kernels import Kernels
from turnout.model.layers import Linear, use_kernels

ADAPTER = "adapter"
"""The name under which a projection holds its adapter."""


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a shell-style pattern matches a dotted name, or consecutive whole words of it."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


@dataclass(frozen=True)
class Tuning:
    """By default, every parameter learns that its module has not frozen."""

    adapter: AdapterBuilder | None = None
    freeze: Sequence[str] = ()

    @property
    def also_train(self) -> Sequence[str]:
        return () if self.adapter is None or self.adapter.also_train == "auto" else self.adapter.also_train

    def freezes(self, name: str) -> bool:
        """Whether one of the model's own parameters is kept from learning."""
        return matches(name, self.freeze) or (self.adapter is not None and not matches(name, self.also_train))

    def apply(self, model: nn.Module, precision: Precision, kernels: Kernels) -> None:
        """Change a model that has `blocks`, while its parameters are on the meta device.

        A parameter that is frozen here takes the dtype in which it is used, and a mesh stores it in that alone.
        """
        for name, parameter in model.named_parameters():
            if self.freezes(name):
                parameter.requires_grad_(False).data = parameter.data.to(used_dtype(parameter.ndim, precision))
        if self.adapter is None:
            return
        for projection, target in list(_targets(model, self.adapter.targets, self.adapter.adapts_experts)):
            adapter = self.adapter.build(target)
            use_kernels(adapter, kernels)
            projection.add_module(ADAPTER, adapter)
            projection.forward = partial(_adapted if target.experts is None else _adapted_groups, projection)
            for name, parameter in adapter.named_parameters(f"{target.name}.{ADAPTER}"):
                parameter.requires_grad_(parameter.requires_grad and not matches(name, self.freeze))
        for block in model.get_submodule("blocks").children():
            if dropouts := [module for module in block.modules() if isinstance(module, InputDropout)]:
                block.forward = partial(_lending_context, block.forward, dropouts)

    def check(self, model: nn.Module) -> None:
        """Refuse patterns that have had no effect on the whole model, and a model with nothing left to learn."""
        if self.adapter is not None:
            targets = _targets(model, ["*"], self.adapter.adapts_experts)
            parts = [_part_name(target.name, part) for _, target in targets for part in target.parts]
            _require_matches("adapter.targets", self.adapter.targets, "projection", parts)
        names = [name for name, _ in model.named_parameters()]
        _require_matches("adapter.also_train", self.also_train, "parameter", names)
        _require_matches("train.freeze", self.freeze, "parameter", names)
        if self.freeze and not any(parameter.requires_grad for parameter in model.parameters()):
            raise UserError("train.freeze: no parameter is left to train. Use narrower patterns.")


UNTUNED = Tuning()


def used_dtype(axes: int, precision: Precision) -> torch.dtype:
    """In which a parameter that no optimizer updates can be held. Autocast would narrow a matrix at each use."""
    return precision.compute if axes > 1 and precision.parameter == torch.float32 else precision.parameter


def adapters(model: nn.Module) -> dict[str, Adapter]:
    """Those in a model or a block, by the name of their projection."""
    found = ((name, module) for name, module in model.named_modules() if isinstance(module, Adapter))
    return {name.removesuffix(f".{ADAPTER}"): module for name, module in found}


def adapter_parameters(model: nn.Module) -> set[str]:
    return {name for at, each in adapters(model).items() for name, _ in each.named_parameters(f"{at}.{ADAPTER}")}


def cut_axes(block: nn.Module, split: Split) -> dict[str, int]:
    """Those of `split.axes` that this block has, with those of the adapters on its divided projections."""
    axes = {name: split.axes[name] for name, _ in block.named_parameters() if name in split.axes}
    for name, adapter in adapters(block).items():
        if (axis := split.axes.get(f"{name}.weight")) is None:
            continue
        if (own := adapter.split(axis)) is None:
            raise UserError(f"adapter: {type(adapter).__name__} cannot be divided as {name} is. Set mesh.tp=1.")
        axes |= {f"{name}.{ADAPTER}.{parameter}": cut for parameter, cut in own.items()}
    return axes


def _targets(model: nn.Module, patterns: Sequence[str], experts: bool) -> Iterator[tuple[nn.Module, Target]]:
    """The blocks' projections that match."""
    inside = {part for adapter in adapters(model).values() for part in adapter.modules()}
    for name, module in model.get_submodule("blocks").named_modules(prefix="blocks"):
        if isinstance(module, nn.Linear) and (hasattr(module, ADAPTER) or _multiplies_plainly(module)):
            parts = tuple(part for part in _parts(module) if matches(_part_name(name, part), patterns))
            if parts and module not in inside:
                yield module, Target(name, module.in_features, module.out_features, module.bias is not None, parts)
        elif experts and isinstance(module, GroupedLinear) and matches(name, patterns):
            whole = (ProjectionPart("", module.out_features),)
            yield module, Target(name, module.in_features, module.out_features, False, whole, module.experts)


def _multiplies_plainly(module: nn.Linear) -> bool:
    """One with a `forward` of its own may compute what no merged weight could."""
    return type(module).forward in (Linear.forward, nn.Linear.forward) and "forward" not in vars(module)


def _parts(projection: nn.Linear) -> Iterator[ProjectionPart]:
    sizes = projection.packed if isinstance(projection, Linear) and projection.packed else {"": 1}
    first, period = 0, sum(sizes.values())
    for name, size in sizes.items():
        yield ProjectionPart(name, projection.out_features // period * size, first, size, period)
        first += size


def _part_name(projection: str, part: ProjectionPart) -> str:
    return f"{projection}.{part.name}" if part.name else projection


def _require_matches(key: str, patterns: Sequence[str], kind: str, names: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            shown = [name for name in names if not name.startswith("blocks.") or name.startswith("blocks.0.")]
            there = f"With one block for all, they are: {', '.join(shown)}." if shown else "This block has none."
            raise UserError(f"{key}: '{pattern}' matches no {kind}. {there}")


def _adapted(projection: nn.Module, x: Tensor) -> Tensor:
    # The compiler would tell one layer's bound method from another's, and compile each block anew.
    out: Tensor = getattr(projection, ADAPTER)(partial(type(projection).forward, projection), x)
    return out


def _adapted_groups(projection: nn.Module, rows: Tensor, ends: Tensor) -> Tensor:
    out: Tensor = getattr(projection, ADAPTER).grouped(partial(type(projection).forward, projection), rows, ends)
    return out


def _lending_context(
    forward: Callable[[Tensor, Context], Tensor | Output], dropouts: Sequence[InputDropout], x: Tensor, context: Context
) -> Tensor | Output:
    """This is inside what is recomputed, so a later micro-batch's context never reaches an earlier one's backward."""
    for dropout in dropouts:
        dropout.context = context
    out = forward(x, context)
    for dropout in dropouts:
        dropout.context = None
    return out
