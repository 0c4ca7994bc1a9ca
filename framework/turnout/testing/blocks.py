"""Checks of a block."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from turnout.base.hardware import find_device
from turnout.contracts.attention import Attention, AttentionBackend
from turnout.contracts.batch import Context, Mask
from turnout.contracts.block import STANDARD_LAYOUT
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.attention import TorchAttention
from turnout.model.block import BlockBuilder
from turnout.registry.kernels import resolve
from turnout.testing.fixtures import (
    SHAPES,
    TOLERANCE,
    Violation,
    expect,
    local_model,
    random_batch,
    reference,
    relative_error,
)
from turnout.testing.meshes import compare_on_ranks

_BF16 = torch.bfloat16


def runs_under_every_policy(builder: BlockBuilder) -> None:
    """It keeps its input's shape and dtype, and gives finite gradients, under each precision policy."""
    for precision in (Precision(), Precision(_BF16), Precision(_BF16, _BF16), Precision(*[_BF16] * 5)):
        for shape in SHAPES:
            model = local_model(shape, builder, precision=precision).model
            x = _stream(shape).to(precision.residual).requires_grad_()
            try:
                y = model.transform(x, model.context(random_batch(shape)), [model.blocks["0"]])
            except RuntimeError as error:
                if precision == Precision():
                    raise
                raise Violation(
                    f"With {precision.parameter} parameters and a {precision.residual} stream it raised: {error}. "
                    "turnout.api.Norm accepts every mix of dtypes, where PyTorch's own norms do not."
                ) from error
            expect(y.shape == x.shape, f"It turned {list(x.shape)} into {list(y.shape)}.")
            expect(y.dtype == x.dtype, f"It turned {x.dtype} into {y.dtype}. Add branches with .to(x.dtype).")
            y.float().square().sum().backward()
            grads = [x.grad, *(parameter.grad for parameter in model.blocks["0"].parameters())]
            expect(all(grad is None or grad.isfinite().all() for grad in grads), "A gradient is not finite.")


def cannot_see_the_future(builder: BlockBuilder) -> None:
    """No token's output depends on a later token."""
    for block, x, context in _cases(builder):
        half = x.shape[1] // 2
        expect(
            _unmoved(block, x, context, changed=slice(half, None), kept=slice(half)),
            "The block sees the future: changing later tokens changed earlier outputs, so it could read its labels. "
            "Mix tokens only through the attention function, which is causal.",
        )


def mixes_only_through_attention(builder: BlockBuilder) -> None:
    """Tokens meet only in the attention function that it was given."""
    for block, x, context in _cases(builder, _OwnValue()):
        expect(
            _unmoved(block, x, context, changed=slice(4), kept=slice(4, None)),
            "The block bypasses the attention function that build() gets: with one that mixes nothing, tokens still "
            "affect each other. Document masks, context parallelism and generation all work through that function.",
        )


def depends_only_on_its_arguments(builder: BlockBuilder) -> None:
    """A sample's output is the same when it is computed again, or in another micro-batch."""
    for block, x, context in _cases(builder):
        whole = block(x, context)
        expect(
            torch.equal(block(x, context), whole),
            "Two calls gave two results. Use turnout.api.Dropout, and keep no state between calls.",
        )
        assert context.keys is not None
        last = replace(context, positions=context.positions[-1:], keys=context.keys[-1:])
        expect(
            relative_error(block(x[-1:], replace(last, stream_positions=last.positions)), whole[-1:]) < TOLERANCE,
            "A sample's output depends on the other samples, so train.micro_batch would change the run.",
        )


def keeps_the_layout_that_it_claims(builder: BlockBuilder) -> None:
    """If it claims the standard layout, it has the standard block's parameters and results."""
    if builder.layout != STANDARD_LAYOUT:
        return
    for shape in SHAPES:
        ours, standard = local_model(shape, builder).model, local_model(shape).model
        found, wanted = ({name: p.shape for name, p in model.named_parameters()} for model in (ours, standard))
        different = sorted({name for name, _ in found.items() ^ wanted.items()})
        expect(
            not different,
            f"It claims the standard layout, but its parameters differ: {', '.join(different[:4])}. "
            "Import and export would misread them. Use the standard names and shapes, or leave `layout` unset.",
        )
        _scramble(standard)
        ours.load_state_dict(standard.state_dict())
        context, x = ours.context(random_batch(shape)), _stream(shape)
        error = relative_error(ours.blocks["0"](x, context), standard.blocks["0"](x, context))
        expect(
            error < TOLERANCE,
            f"It claims the standard layout, but with the same weights its output differs by {error:.1e}, "
            "so an export would be another model. Leave `layout` unset.",
        )


def splits_as_it_says(builder: BlockBuilder) -> None:
    """If it states a split, two tensor-parallel ranks give one process's gradients."""
    if builder.split(SHAPES[0]) is not None:
        compare_on_ranks(reference("mesh.tp=2").mesh.options, builder, SHAPES, ranks=2)


class _OwnValue(TorchAttention):
    """Attention in which each token sees only itself."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        return value.repeat_interleave(query.shape[2] // key.shape[2], dim=2)


def _cases(
    builder: BlockBuilder, backend: AttentionBackend | None = None
) -> Iterator[tuple[nn.Module, Tensor, Context]]:
    """A block in fp32 for each family of model, with an input and a context."""
    builder = resolve("block", builder, find_device("cpu"), Precision())
    for shape in SHAPES:
        block = _scramble(builder.build(shape, 0, Attention(backend or builder.attention_backend(), 0)))
        batch = random_batch(shape)
        yield block, _stream(shape), Context(batch.positions, batch.positions, Mask(), torch.float32, batch.keys)


def _scramble(module: nn.Module) -> nn.Module:
    """Give every parameter sizeable values, so that nothing hides behind a weight that starts at zero."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.detach().normal_(std=0.3, generator=generator)
    return module


def _stream(shape: ModelShape) -> Tensor:
    return torch.randn(3, shape.seq_len, shape.d_model, generator=torch.Generator().manual_seed(1))


def _unmoved(block: nn.Module, x: Tensor, context: Context, *, changed: slice, kept: slice) -> bool:
    """Whether changing some tokens leaves the outputs of others as they were."""
    other = x.clone()
    other[:, changed] = x[:, changed].flip(-1) + 1
    return relative_error(block(other, context)[:, kept], block(x, context)[:, kept]) < TOLERANCE


CHECKS = (
    runs_under_every_policy,
    cannot_see_the_future,
    mixes_only_through_attention,
    depends_only_on_its_arguments,
    keeps_the_layout_that_it_claims,
    splits_as_it_says,
)
