"""Small models and batches, and the measure by which results are compared."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from turnout.base.hardware import find_device
from turnout.contracts.attention import AttentionBackend
from turnout.contracts.batch import Batch
from turnout.contracts.loss import LossBuilder
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.contracts.weight import Weight
from turnout.model.block import BlockBuilder
from turnout.model.initial import distributions, initialize, model_on_meta
from turnout.model.layers import Normal
from turnout.model.local import LocalModel
from turnout.model.tuning import UNTUNED, Tuning
from turnout.recipe.merging import built_in_recipes
from turnout.recipe.recipe import Recipe, load_recipe
from turnout.registry.discovery import Registry
from turnout.registry.kernels import resolve

LLAMA: dict[str, Any] = {
    "norm": "rmsnorm",
    "mlp": "swiglu",
    "positions": "rope",
    "bias": False,
    "tie_embeddings": False,
}
"""The changes that make a shape Llama-style."""


class Violation(AssertionError):
    """A component broke its contract. The message says how, and what to do."""


class NotChecked(Exception):
    """A check cannot be made here. The message says why."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Violation(problem)


@cache
def reference(*overrides: str) -> Recipe:
    """The built-in recipe whose components all others are checked against."""
    return load_recipe(built_in_recipes()["reference"], overrides)


def small_shape(**changes: Any) -> ModelShape:
    """GPT-2's architecture at a size that runs in milliseconds, with any changes."""
    sizes: dict[str, Any] = {"n_layers": 2, "n_heads": 4, "d_model": 32, "seq_len": 16, "vocab_size": 67} | changes
    derived = {"n_kv_heads": sizes["n_heads"], "d_mlp": 4 * sizes["d_model"], "max_positions": sizes["seq_len"]}
    return ModelShape(**derived | sizes)


def local_model(
    shape: ModelShape,
    block: BlockBuilder | None = None,
    loss: LossBuilder | None = None,
    precision: Precision | None = None,
    device: str = "cpu",
    seed: int = 0,
    *,
    attention: AttentionBackend | None = None,
    registry: Registry | None = None,
    tuning: Tuning = UNTUNED,
) -> LocalModel:
    """An initialized model in this process, by default the reference one. Its `.model` is the `GPT`."""
    found, precision = find_device(device), precision or Precision()
    block = resolve("block", block or reference().block.options, found, precision, registry)
    loss = resolve("loss", loss or reference().loss.options, found, precision, registry)
    attention = attention or block.attention_backend()
    model = model_on_meta(shape, precision, block, attention, loss, found.torch, seed, tuning)
    initial = distributions(model)
    local = LocalModel(model, found.torch)
    for weight in local.weights:
        initialize(weight, initial[weight.name], seed)
    local.refresh()
    return local


def random_batch(shape: ModelShape, samples: int = 3, seed: int = 0) -> Batch:
    """Random tokens, with dropout keys."""
    generator = torch.Generator().manual_seed(seed)
    windows = torch.randint(shape.vocab_size, (samples, shape.seq_len + 1), generator=generator)
    return Batch.from_windows(windows, keys=torch.randint(2**32, (samples,), generator=generator))


def relative_error(actual: Tensor, expected: Tensor, floor: float = 1e-6) -> float:
    """The relative L2 error, with a floor on the norm for tensors whose true value is zero."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=floor))


def noise(*sizes: int, seed: int = 0) -> Tensor:
    """Seeded values from the standard normal distribution."""
    return torch.randn(sizes, generator=torch.Generator().manual_seed(seed))


def scramble(weights: Iterable[Weight], seed: int = 1) -> None:
    """Give every weight sizeable values, so that nothing hides behind one that starts at zero."""
    for weight in weights:
        initialize(weight, Normal(std=0.3), seed)


SHAPES = (small_shape(dropout=0.1), small_shape(dropout=0.1, n_kv_heads=2, **LLAMA))
"""One of each family of model."""
TOLERANCE = 1e-5
"""The relative error within which two fp32 results agree."""
