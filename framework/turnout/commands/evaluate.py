"""The loss of a trained model over every token of some validation data, on any mesh."""

import json
import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

from turnout.base.hardware import World
from turnout.base.progress import progress
from turnout.checkpoints.format import State
from turnout.commands.opening import Opened, given_keys, naming_plugins, open_model, unloaded_plugins
from turnout.data.corpus import Data, open_validation
from turnout.data.held_out import check_tail, check_unchanged, check_unseen
from turnout.data.text_size import validation_bytes
from turnout.launch.launcher import hand_back, launch
from turnout.launch.rendezvous import joined, world_from_environment
from turnout.training.assembly import lay_out
from turnout.training.plan import Plan, choose_precision
from turnout.training.resume import with_saved_masks
from turnout.training.sizing import check_fits, fitting_samples
from turnout.training.validation import VAL_LOSS, validation_losses

_APPLICABLE = (
    *(f"data.{key}" for key in ("val", "val_fraction", "train", "mask_documents", "end_of_document")),
    *("data.start_of_document", "data.loss_on", "data.chat_template", "data.chat_date"),
    *("mesh", "loss", "train.micro_batch", "train.compile"),
)
_BATCH_TOKENS = {"cpu": 2**11, "cuda": 2**16}
"""Enough to keep a device's matmuls at full speed."""


@dataclass(frozen=True)
class Evaluation:
    """How well a model predicts its validation data."""

    val_loss: float
    """The mean over all `tokens`, in nats."""
    perplexity: float
    bits_per_byte: float | None
    """The summed loss over `bytes`, which compares models with different tokenizers."""
    tokens: int
    bytes: int | None
    """Of those tokens' text in UTF-8. None without a tokenizer, and for conversations."""
    seq_len: int
    step: int | None
    """Of the checkpoint. None for a Hugging Face model."""
    sets: dict[str, float] = field(default_factory=dict)
    """The loss of each named validation set."""


def evaluate(model: str | Path, *overrides: str, nproc: int = 1) -> Evaluation:
    """The exact loss on `data.val`, or on the part that the run held out. With `nproc`, local ranks share the work."""
    if nproc != 1:
        return Evaluation(**json.loads(launch(["eval", "--", str(model), *overrides], nproc)))

    result = _evaluate_here(str(model), overrides)
    hand_back(json.dumps(asdict(result)))
    return result


def _evaluate_here(reference: str, overrides: Sequence[str]) -> Evaluation:
    """Evaluate, as one rank of the world that the environment describes."""
    world = world_from_environment()
    with joined(world):  # The ranks agree on one checkpoint, and share the work of verifying it.
        opened = open_model(reference, overrides, _APPLICABLE, world)
    plan = _plan(opened, _open_data(opened, overrides), world)
    tokens = plan.data.validation_tokens
    with joined(world, plan.device):
        gpt, model, _, parameters = lay_out(plan)
        gpt.step.fill_(opened.state.step if opened.state else 0)
        opened.model.check_parameters(parameters)
        opened.model.load(model.weights)
        with progress("Evaluating", tokens, "tokens") if world.rank == 0 else nullcontext(lambda _: None) as report:
            losses = validation_losses(model, plan, _micro_batch(plan), report=report)
    loss = losses[VAL_LOSS]
    size = validation_bytes(plan.data)  # Only now has every id been checked.
    return Evaluation(
        val_loss=loss,
        perplexity=math.inf if loss > 700 else math.exp(loss),
        bits_per_byte=loss * tokens / size / math.log(2) if size else None,
        tokens=tokens,
        bytes=size,
        seq_len=plan.shape.seq_len,
        step=opened.state.step if opened.state else None,
        sets={name: losses[f"{VAL_LOSS}/{name}"] for name in plan.data.validation_sets},
    )


def _open_data(opened: Opened, overrides: Sequence[str]) -> Data:
    recipe, shape, own = opened.recipe, opened.shape, opened.model.tokenizer
    if not recipe.settings.data.val_fraction and any(key.startswith("data.train") for key in given_keys(overrides)):
        raise recipe.error("data.train", "eval reads it only for data.val_fraction. Set data.val to score other data.")
    if opened.state is not None:
        recipe = with_saved_masks(recipe, opened.state)
    with naming_plugins(opened.state, overrides):
        data = open_validation(recipe, seq_len=shape.seq_len, model_tokenizer=own, vocab_size=shape.vocab_size)
    if opened.state is not None:
        _check_held_out(data, opened.state, overrides)
    # One of those plugins may have been the source that read the data in training.
    for note in filter(None, [unloaded_plugins(opened.state, overrides), *data.notes]):
        warnings.warn(note.removeprefix("Warning: "), stacklevel=2)
    return data


def _check_held_out(data: Data, state: State, overrides: Sequence[str]) -> None:
    record = state.data | {"train": state.identity["data.train"]}
    if data.recipe.settings.data.val_fraction:
        check_tail(data, state.recipe["data"], state.shape.seq_len, record)
    elif any(f"{key}.".startswith("data.val.") for key in given_keys(overrides)):
        check_unseen(data, record)
    elif "data.loss_on" not in given_keys(overrides):
        check_unchanged(data, record)


def _plan(opened: Opened, data: Data, world: World) -> Plan:
    recipe, device, shape = opened.recipe, opened.device, opened.shape
    layout = recipe.mesh.options.layout(world, shape, recipe.block.options.split(shape))
    plan = Plan(recipe, world, device, *choose_precision(recipe, device), shape, layout, data, opened.model)
    check_fits(device, "The model's weights", plan.footprint.weights(), "Divide it among more ranks with --nproc.")
    return plan


def _micro_batch(plan: Plan) -> int:
    if (given := plan.recipe.settings.train.micro_batch) != "auto":
        return given
    sample = plan.footprint.sample(recompute=True, logits=False)
    enough = max(1, _BATCH_TOKENS[plan.device.type] // plan.shape.seq_len)
    return min(enough, fitting_samples(plan.device, plan.footprint.weights(), sample))
