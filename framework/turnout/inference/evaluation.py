"""The loss of a trained model over every token of some validation data, on any mesh."""

import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from turnout.data.corpus import Data, open_validation
from turnout.data.progress import progress
from turnout.hardware import World
from turnout.inference.commands import Evaluation
from turnout.inference.opening import Opened, check_fits, given_keys, naming_plugins, open_model, unloaded_plugins
from turnout.runs.rendezvous import joined, world_from_environment
from turnout.training.assembly import lay_out
from turnout.training.plan import Plan, choose_precision
from turnout.training.sizing import fitting_samples, sample_bytes
from turnout.training.step import validation_loss

_APPLICABLE = (
    *(f"data.{key}" for key in ("val", "val_fraction", "train", "mask_documents", "end_of_document")),
    *("mesh", "loss", "train.micro_batch", "train.compile"),
)
_BATCH_TOKENS = {"cpu": 2**11, "cuda": 2**16}
"""Enough to keep a device's matrix products at full speed."""
_COUNTED_AT_ONCE = 2**22


def evaluate_model(reference: str, overrides: Sequence[str]) -> Evaluation:
    """Evaluate, as one rank of the world that the environment describes."""
    world = world_from_environment()
    opened = open_model(reference, overrides, _APPLICABLE, world)
    plan = _plan(opened, _open_data(opened, overrides), world)
    tokens = plan.data.validation_tokens
    with joined(world, plan.device):
        model, _, parameters = lay_out(plan)
        opened.model.check_parameters(parameters)
        opened.model.load(model.weights)
        with progress("Evaluating", tokens, "tokens") if world.rank == 0 else nullcontext() as report:
            loss = validation_loss(model, plan.data, plan.layout.data, _micro_batch(plan), plan.device.torch, report)
    size = _count_bytes(plan.data)  # Only now has every id been checked.
    return Evaluation(
        val_loss=loss,
        perplexity=math.inf if loss > 700 else math.exp(loss),
        bits_per_byte=loss * tokens / size / math.log(2) if size else None,
        tokens=tokens,
        bytes=size,
        seq_len=plan.shape.seq_len,
        step=opened.state.step if opened.state else None,
    )


def _open_data(opened: Opened, overrides: Sequence[str]) -> Data:
    recipe, shape, own = opened.recipe, opened.shape, opened.model.tokenizer
    if not recipe.settings.data.val_fraction and any(key.startswith("data.train") for key in given_keys(overrides)):
        raise recipe.error("data.train", "eval reads it only for data.val_fraction. Set data.val to score other data.")
    with naming_plugins(opened.state, overrides):
        data = open_validation(recipe, seq_len=shape.seq_len, model_tokenizer=own, vocab_size=shape.vocab_size)
    # One of those plugins may have been the source that read the data in training.
    for note in filter(None, [unloaded_plugins(opened.state, overrides), *data.notes]):
        warnings.warn(note, stacklevel=2)
    return data


def _plan(opened: Opened, data: Data, world: World) -> Plan:
    recipe, device, shape = opened.recipe, opened.device, opened.shape
    layout = recipe.mesh.options.layout(world, shape, recipe.block.options.split(shape))
    plan = Plan(recipe, world, device, *choose_precision(recipe, device), shape, layout, data, opened.model)
    check_fits(device, *_held(plan), "Divide it among more ranks with --nproc.")
    return plan


def _held(plan: Plan) -> tuple[int, int]:
    """How many weights a rank stores, and the bytes of each: fp32, and a working copy if that is narrower."""
    layout, working = plan.layout, plan.precision.parameter.itemsize
    shards = layout.parameter_shards * layout.feature_shards * layout.stages
    return plan.shape.matrix_weights // shards, 4 + (working if working < 4 else 0)


def _micro_batch(plan: Plan) -> int:
    if (given := plan.recipe.settings.train.micro_batch) != "auto":
        return given
    sample = sample_bytes(plan.shape, plan.layout, plan.precision, recompute=True, logits=plan.loss.holds_logits)
    enough = max(1, _BATCH_TOKENS[plan.device.type] // plan.shape.seq_len)
    return min(enough, fitting_samples(plan.device, math.prod(_held(plan)), sample))


def _count_bytes(data: Data) -> int | None:
    """The length in UTF-8 of the tokens that have a loss, if a tokenizer says what they stand for."""
    if data.tokenizer is None:
        return None
    sizes = np.pad(data.tokenizer.token_bytes(), (0, data.vocab_size - data.tokenizer.vocab_size))
    return sum(
        int(sizes[span.stream.read(start, min(start + _COUNTED_AT_ONCE, span.stop))].sum())
        for span in data.validation
        for start in range(span.start + 1, span.stop, _COUNTED_AT_ONCE)
    )
