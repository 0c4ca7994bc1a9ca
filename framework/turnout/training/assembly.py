"""From a plan to a job that is ready to step. This is where all the plugins meet."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from turnout.checkpoints.adaptation import Adaptation
from turnout.checkpoints.format import Checkpoint
from turnout.contracts.batch import Context
from turnout.contracts.block import Output
from turnout.contracts.mesh import ShardedModel
from turnout.contracts.partitioner import Partitioner
from turnout.contracts.weight import Weight
from turnout.model.gpt import GPT
from turnout.model.initial import distributions, initialize, model_on_meta
from turnout.model.layers import Normal
from turnout.model.tallies import Tallies
from turnout.model.tuning import adapter_parameters, adapters
from turnout.training.graphed import with_graph
from turnout.training.optimizer import MixedOptimizer
from turnout.training.plan import Plan
from turnout.training.reported import ReportedTerms
from turnout.training.sizing import check_fits

_BYTES_PER_TOKEN = 4 * 3 * 8
"""Ids, labels and positions in int64, for this step and those that are read ahead."""


@dataclass(frozen=True)
class Job:
    """One rank's live parts of a run."""

    plan: Plan
    gpt: GPT
    model: ShardedModel
    """`gpt` on the mesh."""
    terms: ReportedTerms
    tallies: Tallies
    optimizer: MixedOptimizer
    partitioner: Partitioner
    parameters: dict[str, int]
    """The elements of each parameter of the whole model."""

    @property
    def adaptation(self) -> Adaptation | None:
        """What a checkpoint records of any adapter."""
        if (adapter := self.plan.recipe.adapter) is None:
            return None
        return Adaptation(
            adapter=adapter.to_dict(),
            targets=[each.target for each in adapters(self.gpt).values()],
            parameters=sorted(adapter_parameters(self.gpt)),
            base=self.plan.origin.base if self.plan.origin else None,
        )

    @property
    def shards_to_save(self) -> list[Weight]:
        in_base = self.plan.in_base(self.gpt)
        return [weight for weight in self.model.weights if weight.name not in in_base] + self.optimizer.state_shards()


def lay_out(plan: Plan) -> tuple[GPT, ShardedModel, dict[str, Normal], dict[str, int]]:
    """The model, the same on its mesh with its weights unfilled, and each parameter's initial distribution and size."""
    settings = plan.recipe.settings
    mesh = plan.recipe.mesh.options.build(plan.layout, plan.device, plan.precision)
    attention = mesh.wrap_attention(plan.block.attention_backend())
    gpt = model_on_meta(
        plan.shape, plan.precision, plan.block, attention, plan.loss, plan.device.torch, settings.seed, plan.tuning
    )
    gpt.skips_unlabeled = plan.data.packed
    initial, parameters = distributions(gpt), {name: meta.numel() for name, meta in gpt.named_parameters()}

    mesh.split(gpt, plan.block.split(plan.shape))
    for block in gpt.blocks.values():
        if settings.train.activation_checkpointing:
            block.forward = partial(recomputed, block.forward)
        if plan.compile:
            block.compile()
    return gpt, mesh.shard(gpt), initial, parameters


def assemble(plan: Plan, saved: Checkpoint | None = None) -> Job:
    """Build a job: new, or as it was at a checkpoint from any mesh."""
    settings = plan.recipe.settings
    partitioner = plan.partitioner(saved.state.partitioner if saved else {})
    _check_memory(plan)
    gpt, model, initial, parameters = lay_out(plan)
    new = set(parameters)
    if source := saved or plan.origin:
        new = set() if saved else adapter_parameters(gpt)
        source.check_parameters(parameters.keys() - new)
        source.load([weight for weight in model.weights if weight.name not in new])
    for weight in (weight for weight in model.weights if weight.name in new):
        initialize(weight, initial[weight.name], settings.seed)

    trainable = [weight for weight in model.weights if weight.trainable]
    update, mixin = plan.optimizer.build(trainable, plan.precision), plan.mixin.options.build(plan.precision)
    optimizer = MixedOptimizer(update, mixin, trainable, settings.train.clip, plan.device.torch)
    terms, tallies = ReportedTerms(gpt.terms), Tallies(gpt, model.weights)
    if saved is not None:
        tallies.restore(saved.state.tallies)
        gpt.step.fill_(saved.state.step)
        saved.load(optimizer.state_shards())
        optimizer.mixin.load_state_dict(saved.state.mixins.get(plan.mixin.name, optimizer.mixin.state_dict()))
    return Job(plan, gpt, with_graph(model, gpt.terms, plan), terms, tallies, optimizer, partitioner, parameters)


def recomputed(forward: Callable[[Tensor, Context], Tensor | Output], x: Tensor, context: Context) -> Tensor | Output:
    """The compiler traces `checkpoint` only when it is called from a function like this one, and else skips it."""
    y: Tensor | Output = checkpoint(forward, x, context, use_reentrant=False)
    return y


def _check_memory(plan: Plan) -> None:
    """Refuse a run that is far from fitting."""
    length, footprint = plan.shape.seq_len, plan.footprint
    needs = {
        f"model: {plan.cost.parameters:,} parameters": footprint.state(),
        f"model.seq_len: samples of {length:,} tokens": footprint.sample(recompute=True, logits=False),
        f"train.global_batch: {plan.rank_batch:,} samples a rank": plan.rank_batch * length * _BYTES_PER_TOKEN,
    }
    for subject, need in needs.items():
        check_fits(
            plan.device, subject, need, "Use more ranks or a smaller size; `turnout check` sizes a run.", slack=1.5
        )
