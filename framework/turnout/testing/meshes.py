"""Checks of a mesh builder, on real processes."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from turnout.base.collective import sum_over_ranks
from turnout.base.errors import UserError
from turnout.base.hardware import World
from turnout.contracts.attention import Attention
from turnout.contracts.batch import IGNORE, Context
from turnout.contracts.block import Output, Split
from turnout.contracts.mixin import Mixin
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.block import BlockBuilder
from turnout.model.branches import MLP, SelfAttention, split_branches
from turnout.model.layers import Norm
from turnout.model.mesh import MeshBuilder
from turnout.testing.fixtures import SHAPES, Violation, expect
from turnout.testing.lab import Lab
from turnout.testing.trial import Trial

_DEFAULT = Precision(compute=torch.bfloat16, parameter=torch.bfloat16, buffer=torch.bfloat16)
_FROZEN = "mlp.up.weight"


def gives_the_run_of_one_process(builder: MeshBuilder, lab: Lab) -> None:
    """On several ranks it gives one process's loss and gradients, and each weight has one owner."""
    _on_ranks(builder, lab, _first_steps)


def uses_the_weights_as_they_now_are(builder: MeshBuilder, lab: Lab) -> None:
    """A later step keeps nothing from an earlier one."""
    _on_ranks(builder, lab, _later_steps)


def passes_on_all_of_a_step(builder: MeshBuilder, lab: Lab) -> None:
    """The loss scale, document masks and tokens without a label reach the model."""
    _on_ranks(builder, lab, _scale_and_masks)


def serves_every_block(builder: MeshBuilder, lab: Lab) -> None:
    """A block gets its whole context, its named terms count, and its frozen weights stay frozen."""
    _on_ranks(builder, lab, _demanding_block)


def follows_the_precision(builder: MeshBuilder, lab: Lab) -> None:
    """Parameters and reductions have the policy's dtypes, and stored weights and gradients are fp32."""
    _on_ranks(builder, lab, _dtypes)


def _on_ranks(builder: MeshBuilder, lab: Lab, function: Callable[[MeshBuilder, Lab], None]) -> None:
    refusals = []
    for ranks in (2, 3, 4, 6, 8):
        try:
            builder.layout(World(1, ranks), SHAPES[1], split_branches(SHAPES[1]))
        except UserError as error:
            refusals.append(error)
        else:
            return lab.on_ranks(ranks, function, builder)
    raise Violation(f"It refuses every world of 2 to 8 ranks. For 2 it says: {refusals[0]}")


def _first_steps(builder: MeshBuilder, lab: Lab) -> None:
    for shape in SHAPES:
        trial = Trial(builder, shape, lab)
        owners = {whole.name: torch.zeros(whole.shape) for whole in trial.alone.weights}
        for shard in trial.model.weights:
            shard.part(owners[shard.name]).add_(shard.owned)
        for name, count in {name: sum_over_ranks(count) for name, count in owners.items()}.items():
            expect(
                (count == 1).all(),
                f"Elements of {name} have from {count.min():.0f} to {count.max():.0f} owners, so gradient norms and "
                "checkpoints would be wrong. Set Weight.owned on exactly one of the ranks that hold a shard.",
            )
        trial.compare(
            "The mesh must reduce gradients, as a sum over every rank that saw other tokens, and not as a mean. "
            "It must not reduce the loss."
        )


def _later_steps(builder: MeshBuilder, lab: Lab) -> None:
    for precision in (Precision(), _DEFAULT):
        trial = Trial(builder, SHAPES[0], lab, precision=precision)
        first = {name: grad.clone() for name, grad in trial.step().grads.items()}
        expect(
            all(torch.allclose(grad, first[name], atol=1e-6) for name, grad in trial.step().grads.items()),
            "The same step gave other gradients the second time. Start each call from zero, and keep no gradient.",
        )
        trial.fill(seed=2)
        trial.compare(
            "That was after the weights had changed. The optimizer writes to Weight.values, so bring every working "
            "copy up to date at the start of forward and of forward_backward."
        )


def _scale_and_masks(builder: MeshBuilder, lab: Lab) -> None:
    trial = Trial(builder, SHAPES[1], lab)
    plain, trial.mixin = trial.mixin, _Scaling(torch.float32)
    trial.compare("That was under a loss scale. Differentiate objective(loss), and give objective.grad to the model.")
    batch, trial.mixin = trial.batch, plain
    lengths = 3 + torch.arange(len(batch))[:, None] % 7
    trial.batch = replace(batch, starts=batch.positions // lengths * lengths)
    trial.compare("That was with document masks. Divide every tensor of a batch, as Batch.map does, and `starts` too.")
    trial.batch = replace(batch, labels=batch.labels.masked_fill(batch.positions >= lengths, IGNORE))
    trial.compare("Some tokens had no label. Leave the division to the objective, which has the global count.")


def _demanding_block(builder: MeshBuilder, lab: Lab) -> None:
    trial = Trial(builder, SHAPES[1], lab, _Demanding())
    for gpt in (trial.gpt, trial.alone.model):
        gpt.step.fill_(3)
    trial.compare(
        "The block returned named terms. Run blocks through GPT.transform with objective.grad, and leave "
        "GPT.terms for the core to take."
    )
    grads, wholes = trial.step().grads, {whole.name: whole.values for whole in trial.alone.weights}
    for weight in trial.model.weights:
        frozen = weight.name.endswith(_FROZEN)
        expect(
            weight.trainable != frozen and not (frozen and grads[weight.name].numel()),
            f"{weight.name} has requires_grad={not frozen}, and the optimizer must move only what has that set. "
            "Copy it to Weight.trainable, and give a frozen weight a gradient with no elements.",
        )
        expect(
            torch.equal(weight.values, weight.part(wholes[weight.name])),
            f"A step changed {weight.name}. Only the optimizer may write to the weights.",
        )


def _dtypes(builder: MeshBuilder, lab: Lab) -> None:
    trial = Trial(builder, SHAPES[1], lab, _Demanding(demands_context=False), precision=_DEFAULT)
    grads = [grad for grad in trial.step(passes=1).grads.values() if grad.numel()]
    expect(
        all(tensor.dtype == torch.float32 for tensor in (*grads, *(weight.values for weight in trial.model.weights))),
        "With bf16 parameters, the stored weights or the gradients are not fp32. Only working copies may be narrow.",
    )
    # An fp32 sum of several ranks' gradients has more bits than bf16 can hold.
    expect(
        trial.layout.data.size == 1 or not all(torch.equal(grad.bfloat16().float(), grad) for grad in grads),
        "Gradients are reduced in bf16 under a policy that says fp32. Reduce in precision.reduction.",
    )


class _Scaling(Mixin):
    def pre_backward(self, loss: Tensor) -> Tensor:
        return loss * self.get_grad_div_scale()

    def get_grad_div_scale(self) -> float:
        return 1024.0


class _Demanding(BlockBuilder):
    """A block that uses all that a block may."""

    kernels: str = "turnout/reference"
    demands_context: bool = True
    reads_embedding = True

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return _DemandingBlock(shape, attention, self.demands_context)

    def split(self, shape: ModelShape) -> Split:
        return split_branches(shape)


class _DemandingBlock(nn.Module):
    def __init__(self, shape: ModelShape, attention: Attention, demands_context: bool) -> None:
        super().__init__()
        self.norm, self.attention, self.mlp = Norm(shape), SelfAttention(shape, attention), MLP(shape)
        self.get_parameter(_FROZEN).requires_grad_(False)
        self.demands_context = demands_context

    def forward(self, x: Tensor, context: Context) -> Tensor | Output:
        expect(
            self.norm.weight.dtype == context.dtype and x.dtype == torch.float32,
            f"Under a policy with {context.dtype} parameters and an fp32 residual stream, a block had "
            f"{self.norm.weight.dtype} parameters and a {x.dtype} input. Follow model.precision.",
        )
        normed = self.norm(x)
        branches: Tensor = self.attention(normed, context) + self.mlp(normed)
        x = x + branches
        if not self.demands_context:
            return x
        if context.embedding is None or context.tokens is None or context.step is None:
            raise Violation(
                "A block that sets reads_embedding lacks context.embedding, tokens or step. Make the context with "
                "GPT.context and GPT.with_embedding, and carry the embedding from stage to stage."
            )
        x = x + context.embedding * (context.own_rows(context.tokens) + context.step).cos()[..., None]
        return Output(x, losses={"size": x.square().mean(-1)}, figures={"peak": x.amax(-1)})


CHECKS = (
    gives_the_run_of_one_process,
    uses_the_weights_as_they_now_are,
    passes_on_all_of_a_step,
    serves_every_block,
    follows_the_precision,
)
