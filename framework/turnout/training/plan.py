"""A recipe with every `auto` decided for some hardware. Making one starts no process and allocates no model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from platform import python_version
from typing import Any

import torch

from turnout.base.errors import UserError
from turnout.base.hardware import Device, World
from turnout.checkpoints.format import Checkpoint
from turnout.checkpoints.lineage import Parent, Progress
from turnout.checkpoints.pretrained import Pretrained
from turnout.contracts.callback import RunOutline
from turnout.contracts.loss import LossBuilder
from turnout.contracts.mesh import Layout
from turnout.contracts.mixin import MixinBuilder
from turnout.contracts.optimizer import OptimizerBuilder
from turnout.contracts.partitioner import Partitioner
from turnout.contracts.precision import DTYPE_NAMES, Precision
from turnout.contracts.shape import ModelShape
from turnout.data.corpus import Data, open_data
from turnout.model.block import BlockBuilder
from turnout.model.cost import ModelCost
from turnout.model.gpt import GPT
from turnout.model.tuning import Tuning, adapter_parameters
from turnout.recipe.recipe import RECORD, Choice, Recipe
from turnout.registry.kernels import resolve
from turnout.training.inputs import open_inputs
from turnout.training.length import with_length_decided
from turnout.training.sizing import Footprint, fitting_samples

_HARDWARE = {"fp8": "a Hopper, Ada or Blackwell GPU", "int8": "a GPU from Ampere on, or a CPU with AVX-512 VNNI"}


@dataclass(frozen=True)
class Plan:
    """What one rank will run."""

    recipe: Recipe
    world: World
    device: Device
    precision: Precision
    mixin: Choice[MixinBuilder]
    shape: ModelShape
    layout: Layout
    data: Data
    origin: Pretrained | None
    """The model that `model.init_from` names, or that a branch goes on from."""
    parent: Parent | None = None

    @cached_property
    def block(self) -> BlockBuilder:
        """Resolved on demand, since that may build kernels."""
        asked, matmul = self.recipe.block.options, self.precision.matmul
        block = resolve("block", asked, self.device, self.precision, self.recipe.registry)
        emulates = asked.kernels.lower() != "auto" and not block.runs_on.overrides("scaled_matmul")
        if matmul is not None and matmul not in self.device.matmuls and not emulates:
            raise self.recipe.error(
                "precision.matmul",
                f"{self.device.name} cannot multiply in {matmul}, which needs {_HARDWARE[matmul]}. Leave the key out, "
                "or set block.kernels=reference to emulate it, slowly.",
            )
        return block

    @cached_property
    def loss(self) -> LossBuilder:
        return resolve("loss", self.recipe.loss.options, self.device, self.precision, self.recipe.registry)

    @cached_property
    def optimizer(self) -> OptimizerBuilder:
        return resolve("optimizer", self.recipe.optimizer.options, self.device, self.precision, self.recipe.registry)

    @cached_property
    def cost(self) -> ModelCost:
        return ModelCost.of(self.block, self.shape, self.precision, self.tuning)

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.recipe.adapter.options if self.recipe.adapter else None, self.recipe.settings.train.freeze)

    def in_base(self, model: GPT) -> frozenset[str]:
        """The parameters that checkpoints leave out: those of the trained model that an adapter has frozen."""
        if self.recipe.adapter is None or self.origin is None or self.origin.base is None:
            return frozenset()
        frozen = frozenset(name for name, _ in model.named_parameters() if self.tuning.freezes(name))
        return frozen - adapter_parameters(model)

    def evaluates(self, step: int) -> bool:
        """Whether a step's line has a `val_loss`."""
        settings = self.recipe.settings
        due = step == settings.train.steps or (settings.eval.every > 0 and step % settings.eval.every == 0)
        return due and bool(self.data.validation)

    @cached_property
    def outline(self) -> RunOutline:
        names = ("val_loss", *(f"val_loss/{name}" for name in self.data.validation_sets))
        steps = self.recipe.settings.train.steps
        return RunOutline(steps, self.shape, self.data.tokenizer, names if self.data.validation else ())

    @property
    def needs_dropout_keys(self) -> bool:
        return self.shape.dropout > 0 or self.recipe.adapter is not None

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.cost, self.layout, self.precision)

    @property
    def unread_keys(self) -> list[str]:
        """The `model` keys that the recipe sets and that the block never reads."""
        model = self.recipe.settings.model
        given = {key for key in model.model_fields_set - {"init_from"} if getattr(model, key) != "auto"}
        return [f"model.{key}" for key in sorted(given - self.cost.keys_read)]

    @cached_property
    def micro_batch(self) -> int:
        """The most samples in one forward pass."""
        train = self.recipe.settings.train
        most = train.micro_batch
        if most == "auto":
            logits, footprint = self.recipe.loss.options.holds_logits, self.footprint
            sample = footprint.sample(recompute=train.activation_checkpointing, logits=logits)
            most = fitting_samples(self.device, footprint.state() + footprint.pipeline(self.rank_batch), sample)
            if self.layout.stages > 1:
                # A pipeline is idle for much of a step unless it has several micro-batches for each stage.
                most = min(most, max(1, self.rank_batch // (4 * self.layout.stages)))
        return min(most, self.rank_batch)

    @property
    def rank_batch(self) -> int:
        """The samples that each data rank reads in a step."""
        return self.recipe.settings.train.global_batch // self.layout.data.size

    @property
    def step_tokens(self) -> int:
        return self.recipe.settings.train.global_batch * self.shape.seq_len

    @cached_property
    def before(self) -> Progress:
        """What a branch's ancestors had done. In any other run it is all 0."""
        return self.parent.progress if self.parent else Progress()

    def tokens_through(self, step: int) -> int:
        return self.before.tokens + (step - self.before.step) * self.step_tokens

    def progress(self, step: int, seconds: float) -> Progress:
        tokens = self.tokens_through(step)
        flops = self.before.flops + (tokens - self.before.tokens) * self.cost.flops_per_token
        return Progress(bookmark=self.data.reading.bookmark(step), tokens=tokens, flops=flops, seconds=seconds)

    @property
    def epochs(self) -> float:
        train = self.recipe.settings.train
        return (train.steps - self.before.step) * train.global_batch / self.data.samples

    @property
    def compile(self) -> bool:
        wanted = self.recipe.settings.train.compile
        return self.block.prefers_compile(self.device) if wanted == "auto" else wanted

    @property
    def deterministic(self) -> bool:
        return self.device.type == "cpu" or self.recipe.settings.train.deterministic is True

    def partitioner(self, state: dict[str, Any]) -> Partitioner:
        """The partitioner, given its saved state, or none for a new run."""
        return self.data.partitioner(self.layout.data, state)

    def to_dict(self) -> dict[str, Any]:
        """The resolved recipe, which loads again as a recipe."""
        recipe = self.recipe
        resolved = recipe.to_dict()
        resolved["device"] = self.device.type
        resolved["model"] |= self.shape.to_dict()
        resolved["train"] |= {"micro_batch": self.micro_batch, "compile": self.compile}
        resolved["train"]["deterministic"] = self.deterministic
        resolved["mixin"] = self.mixin.to_dict()
        for kind in ("block", "loss", "optimizer"):
            resolved[kind] = replace(getattr(recipe, kind), options=getattr(self, kind)).to_dict()
        dtypes = {part: DTYPE_NAMES[dtype] for part, dtype in self.precision.dtypes.items()}
        for kind, found in (("precision", {"dtype": dtypes["compute"]}), ("mesh", self.layout.axes)):
            resolved[kind] |= {key: value for key, value in found.items() if resolved[kind].get(key) == "auto"}
        packages = {offer.plugin: offer.origin for offer in recipe.registry.offers}
        resolved[RECORD] = {
            "versions": {"python": python_version()} | {name: version(name) for name in ("turnout", "torch")},
            "plugins": packages,
            "hardware": {
                "name": self.device.name,
                "nodes": self.world.nodes,
                "nproc": self.world.ranks_per_node,
                "threads": torch.get_num_threads(),
            },
            "dtypes": dtypes,
            "kernels": self.kernels,
            "tokenizer": self.data.tokenizer.name if self.data.tokenizer else None,
        } | ({"parent": self.parent.record()} if self.parent else {})
        return resolved

    @property
    def kernels(self) -> dict[str, str]:
        """What runs each operation."""
        parts = self.block, self.loss, self.optimizer
        return {operation: name for part in parts for operation, name in part.kernels_in_use().items()}


def make_plan(
    recipe: Recipe,
    world: World,
    device: Device,
    origin: Pretrained | None = None,
    open_data: Callable[..., Data] = open_data,
    saved: Checkpoint | None = None,
) -> Plan:
    """Check that a recipe can run on this hardware, and open its data.

    `origin` stands in for `model.init_from`, and `saved` is the checkpoint that the run goes on from.
    """
    precision, mixin = choose_precision(recipe, device)
    for logger in recipe.loggers:
        logger.options.check()
    recipe, shape, data, origin = open_inputs(recipe, origin, open_data, saved)
    parent = saved.state.parent if saved else None
    before = parent.progress if parent else Progress()
    data = replace(data, start=before.bookmark)
    recipe = with_length_decided(recipe, data, before, saved.state if saved else None)
    if recipe.settings.checkpoint.keep_best and data.train and not data.validation:
        raise recipe.error("checkpoint.keep_best", "it goes by the validation loss. Set data.val or data.val_fraction.")
    recipe = recipe.also_training(_with_new_tokens(origin, data, shape))
    if recipe.block.options.logit_cap() is not None and not recipe.loss.options.applies_cap:
        raise recipe.error(
            "loss",
            f"the block '{recipe.block.name}' caps its logits, and '{recipe.loss.name}' does not say that it "
            "applies the cap. Choose a built-in loss, or use `head.logits` and set `applies_cap = True`.",
        )
    layout = recipe.mesh.options.layout(world, shape, recipe.block.options.split(shape))
    plan = Plan(recipe, world, device, precision, mixin, shape, layout, data, origin, parent)
    for callback in recipe.callbacks if data.train else ():
        try:
            callback.options.check(plan.outline)
        except UserError as error:
            raise recipe.error("callbacks", f"{callback.name}: {error}") from error
    return plan


def _with_new_tokens(origin: Pretrained | None, data: Data, shape: ModelShape) -> list[str]:
    """The parameters that must learn for a model to read and write the tokens that its tokenizer has gained."""
    if origin and origin.tokenizer and data.tokenizer and data.tokenizer.vocab_size > origin.tokenizer.vocab_size:
        return ["tokens.weight"] if shape.tie_embeddings else ["tokens.weight", "output.weight"]
    return []


def choose_precision(recipe: Recipe, device: Device) -> tuple[Precision, Choice[MixinBuilder]]:
    """The dtypes, and a mixin that suits them. `mixin: auto` is the one named like the dtype that needs it."""
    precision = replace(recipe.precision.options.build(device), matmul=recipe.precision.options.matmul)
    mixin = recipe.mixin(auto="fp16" if precision.needs_loss_scaling else DTYPE_NAMES[precision.compute])
    if precision.needs_loss_scaling and not mixin.options.build(precision).scales_loss:
        raise recipe.error(
            "mixin",
            f"fp16 gradients underflow without loss scaling, which '{mixin.name}' does not do. "
            "Set mixin=auto, or choose another precision.dtype.",
        )
    return precision, mixin
