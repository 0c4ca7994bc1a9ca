"""Building a model without memory, and giving each element of its weights a value that no mesh can change."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

from turnout.base.errors import UserError
from turnout.contracts.attention import AttentionBackend
from turnout.contracts.loss import LossBuilder
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.contracts.weight import Weight
from turnout.model.block import BlockBuilder
from turnout.model.gpt import GPT
from turnout.model.layers import Normal
from turnout.model.random import fold, named_key
from turnout.model.scaling import quantize_projections
from turnout.model.tuning import UNTUNED, Tuning

_QUANTILE_BITS = 16
_CHUNK = {"cpu": 2**17, "cuda": 2**24}
"""Elements drawn at a time: what fits a CPU's cache, or fills a GPU."""


def model_on_meta(
    shape: ModelShape,
    precision: Precision,
    block: BlockBuilder,
    attention: AttentionBackend,
    loss: LossBuilder,
    device: torch.device,
    seed: int = 0,
    tuning: Tuning = UNTUNED,
) -> GPT:
    """A model whose parameters have no memory yet, and whose buffers are on the device."""
    with parameters_on_meta(seed):
        model = GPT(shape, precision, block, attention, loss)
        tuning.apply(model, precision, block.runs_on)
    tuning.check(model)
    place_buffers(model, device)
    if precision.matmul is not None:
        quantize_projections(model, precision.matmul, device)
    return model


@contextmanager
def parameters_on_meta(seed: int = 0) -> Iterator[None]:
    """Modules built inside have parameters without memory, and real buffers that are alike on every rank."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta:
            return None
        return nn.Parameter(torch.empty(parameter.shape, device="meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def give_memory(module: nn.Module, allocate: Callable[[str, nn.Parameter], Tensor]) -> None:
    """Replace each of a module's meta parameters with one that holds `allocate(name, parameter)`. Ties are kept."""
    real = {
        meta: nn.Parameter(allocate(name, meta), meta.requires_grad)
        for name, meta in module.named_parameters()
        if meta.is_meta
    }
    for holder in module.modules():
        for name, parameter in list(holder.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(holder, name, real.get(parameter, parameter))


def place_buffers(model: GPT, device: torch.device) -> None:
    """Move buffers to the device, the floating-point ones in the policy's dtype."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(
                module,
                name,
                buffer.to(device, model.precision.buffer if buffer.is_floating_point() else None),
            )


def distributions(model: GPT) -> dict[str, Normal]:
    """What each parameter starts from: its module's `initial`, or the custom for PyTorch's own layers."""
    found = {}
    for name, _ in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        initial = getattr(module, "initial", {})
        if leaf in initial:
            found[name] = initial[leaf]
        elif isinstance(module, nn.Linear | nn.Embedding | nn.Conv1d) and leaf in ("weight", "bias"):
            found[name] = Normal(std=model.shape.init_std) if leaf == "weight" else Normal()
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
            found[name] = Normal(mean=1.0) if leaf == "weight" else Normal()
        else:
            raise UserError(
                f"block: nothing says how the parameter {name} starts. In {type(module).__name__}, "
                f"set self.initial = {{'{leaf}': Normal(mean=..., std=...)}}, with Normal from turnout.api."
            )
    return found


def initialize(weight: Weight, distribution: Normal, seed: int) -> None:
    """Fill a rank's shard. Each element depends only on the seed, the name, and its index in the whole."""
    if not distribution.std or not weight.values.numel():
        weight.values.fill_(distribution.mean)
        return
    device = weight.values.device
    # A lookup gives the same bits on every device, which the inverse error function would not.
    table = (_quantiles() * distribution.std + distribution.mean).float().to(device)
    values = torch.atleast_1d(weight.values)
    key = torch.tensor(named_key(seed, weight.name), device=device)
    starts = weight.offset or (0,)
    first, *others = (torch.arange(a, a + n, device=device) for a, n in zip(starts, values.shape, strict=True))
    rows = max(1, _CHUNK[device.type] // math.prod(values.shape[1:]))
    for part, bits in zip(values.split(rows), fold(key, first).split(rows), strict=True):
        for index in others:
            bits = fold(bits[..., None], index)
        part.copy_(table.take(bits >> (32 - _QUANTILE_BITS)))


@cache
def _quantiles() -> Tensor:
    """Equally likely values of the standard normal distribution."""
    count = 2**_QUANTILE_BITS
    quantiles: Tensor = torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)
    return quantiles
