"""Checks of a block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from turnout.contracts.attention import AttentionBackend
from turnout.contracts.batch import Batch, Context, Mask
from turnout.contracts.block import STANDARD_LAYOUT, Output
from turnout.contracts.precision import Precision
from turnout.model.attention import TorchAttention
from turnout.model.block import BlockBuilder
from turnout.model.gpt import GPT
from turnout.testing.fixtures import (
    SHAPES,
    TOLERANCE,
    Violation,
    expect,
    local_model,
    noise,
    random_batch,
    reference,
    relative_error,
    scramble,
)
from turnout.testing.lab import Lab
from turnout.testing.trial import Trial
from turnout.training.reported import ReportedTerms

_BF16 = torch.bfloat16
_ALL = slice(None)


@dataclass(frozen=True)
class _Case:
    """A model's blocks, and an input for each of them."""

    gpt: GPT
    batch: Batch
    x: Tensor

    @classmethod
    def of(cls, gpt: GPT) -> "_Case":
        shape = gpt.shape
        return cls(gpt, random_batch(shape), noise(3, shape.seq_len, shape.d_model).to(gpt.precision.residual))

    @property
    def context(self) -> Context:
        return replace(self.gpt.context(self.batch), embedding=self.x.flip(-1))

    def results(self, context: Context | None = None) -> dict[str, Tensor]:
        """Each layer's output and terms, by what a message would call them."""
        found, context = {}, context or self.context
        for layer, block in self.gpt.blocks.items():
            found[f"layer {layer}'s output"] = _output(block(self.x.clone(), context))
            # A term may depend on other tokens through `sum_over_sample`, so here that gives a constant.
            returned = block(self.x.clone(), replace(context, sum_tokens=torch.ones_like))
            _, losses, figures = returned if isinstance(returned, Output) else Output(returned)
            for name, values in {**(losses or {}), **(figures or {})}.items():
                # `runs_under_every_policy` reports a term of any other size.
                if isinstance(values, Tensor) and values.numel() == self.batch.tokens.numel():
                    found[f"layer {layer}'s term '{name}'"] = values.reshape(self.batch.tokens.shape)
        return found

    def changed(self, columns: slice) -> "_Case":
        """The case with other tokens in some places."""
        x, tokens = self.x.clone(), self.batch.tokens.clone()
        x[:, columns], tokens[:, columns] = x[:, columns].flip(-1) + 1, (tokens[:, columns] + 1) % 7
        return _Case(self.gpt, replace(self.batch, tokens=tokens), x)

    def part(self, rows: slice, columns: slice) -> "_Case":
        batch = self.batch.map(lambda each: each[rows, columns].contiguous() if each.ndim == 2 else each[rows])
        return _Case(self.gpt, batch, self.x[rows, columns].contiguous())


def runs_under_every_policy(builder: BlockBuilder, lab: Lab) -> None:
    """It keeps its input's shape and dtype, and gives finite gradients and usable terms, under each policy."""
    for precision in (
        Precision(),
        Precision(_BF16),
        Precision(_BF16, _BF16),
        Precision(_BF16, _BF16, _BF16, _BF16, _BF16),
    ):
        for shape in SHAPES:
            case = _Case.of(local_model(shape, builder, precision=precision, registry=lab.registry).model)
            gpt, context, x = case.gpt, case.context, case.x.requires_grad_()
            try:
                y = gpt.transform(x.clone(), context, gpt.blocks.values())
            except RuntimeError as error:
                if precision == Precision():
                    raise
                raise Violation(
                    f"With {precision.parameter} parameters and a {precision.residual} residual stream it raised: "
                    f"{error}. turnout.api.Norm accepts every mix of dtypes, where PyTorch's own norms do not."
                ) from error
            expect(y.shape == x.shape, f"It turned {list(x.shape)} into {list(y.shape)}.")
            expect(y.dtype == x.dtype, f"It turned {x.dtype} into {y.dtype}. Add branches with .to(x.dtype).")
            y.float().square().sum().backward()
            grads = [x.grad, *(parameter.grad for parameter in gpt.blocks.parameters())]
            expect(all(grad is None or grad.isfinite().all() for grad in grads), "A gradient is not finite.")
            ReportedTerms(gpt.terms).shares(like=y)


def cannot_see_the_future(builder: BlockBuilder, lab: Lab) -> None:
    """No token's output or term depends on a later token."""
    for case in _cases(builder, lab):
        half = case.x.shape[1] // 2
        moved = _difference(case.changed(slice(half, None)).results(), case.results(), (_ALL, slice(half)))
        expect(
            not moved,
            f"The block sees the future: changing later tokens changed {moved} at earlier ones, so it could read its "
            "labels. Mix tokens only through the attention function, which is causal.",
        )


def mixes_only_through_attention(builder: BlockBuilder, lab: Lab) -> None:
    """Tokens meet only in the attention function that it was given, and take their positions from the context."""
    for case in _cases(builder, lab, _OwnToken()):
        whole, later = case.results(), (_ALL, slice(5, None))
        expect(
            not _difference(case.changed(slice(5)).results(), whole, later),
            "The block bypasses the attention function that build() gets: with one that mixes nothing, tokens still "
            "affect each other. Document masks, context parallelism and generation all work through that function.",
        )
        moved = _difference(case.part(*later).results(), {name: values[later] for name, values in whole.items()})
        expect(
            not moved,
            f"Given only the end of a sample, as under mesh.cp and in generation, {moved} is different. Take positions "
            "from context.positions, and nothing from the input's length or from a token's index in it.",
        )


def depends_only_on_its_arguments(builder: BlockBuilder, lab: Lab) -> None:
    """A sample's output and terms are the same when they are computed again, or in another micro-batch."""
    for case in _cases(builder, lab):
        held = [*case.gpt.named_buffers(), *case.gpt.named_parameters()]
        before, whole = {name: tensor.clone() for name, tensor in held}, case.results()
        for name, tensor in (*case.gpt.named_buffers(), *case.gpt.named_parameters()):
            expect(
                name not in before or torch.equal(tensor, before[name]),
                f"A forward pass changed {name}. Buffers are not saved, ranks would disagree on it, and recomputation "
                "would change it twice. Keep buffers constant, and read context.step for what follows the run.",
            )
        expect(
            not _difference(case.results(), whole),
            "Two calls gave two results. Use turnout.api.Dropout, and keep no state between calls.",
        )
        other, (first, last) = case.changed(_ALL), case.gpt.blocks.values()
        first(other.x, other.context)
        expect(
            relative_error(_output(last(case.x.clone(), case.context)), whole["layer 1's output"]) < TOLERANCE,
            "One layer leaves a tensor for another, which recomputation and pipelines would read at the wrong time. "
            "Pass nothing but the residual stream, or set reads_embedding and read context.embedding.",
        )
        moved = _difference(case.part(slice(2, 3), _ALL).results(), {name: each[2:] for name, each in whole.items()})
        expect(
            not moved,
            f"For one sample, {moved} depends on the other samples, so train.micro_batch would change the run. "
            "Take no mean or other statistic over the batch.",
        )


def asks_for_what_it_reads(builder: BlockBuilder, lab: Lab) -> None:
    """It reads `context.embedding` only if it says so, and needs nothing that generation lacks."""
    undeclared = "It reads context.embedding, which is None unless its builder sets `reads_embedding = True`."
    for case in _cases(builder, lab):
        whole = case.results()
        if not builder.reads_embedding:
            try:
                without = case.results(replace(case.context, embedding=None))
            except Exception as error:
                raise Violation(undeclared) from error
            expect(not _difference(without, whole), undeclared)
        token = case.part(slice(1), slice(1))
        try:
            with torch.no_grad():
                token.results(replace(token.context, keys=None, labeled=None))
        except Exception as error:
            raise Violation(
                f"It fails on one token as generation gives it, with no context.keys or context.labeled: {error}"
            ) from error


def keeps_the_layout_that_it_claims(builder: BlockBuilder, lab: Lab) -> None:
    """If it claims the standard layout, it has the standard block's parameters and results."""
    if builder.layout != STANDARD_LAYOUT:
        return
    for ours, standard in zip(_cases(builder, lab), _cases(reference().block.options, lab), strict=True):
        found, wanted = ({name: p.shape for name, p in case.gpt.named_parameters()} for case in (ours, standard))
        different = sorted({name for name, _ in found.items() ^ wanted.items()})
        expect(
            not different,
            f"It claims the standard layout, but its parameters differ: {', '.join(different[:4])}. "
            "Import and export would misread them. Use the standard names and shapes, or leave `layout` unset.",
        )
        losses = [case.gpt.eval()(case.batch) for case in (ours, standard)]
        expect(
            not _difference(ours.results(), standard.results()) and relative_error(*losses) < TOLERANCE,
            "It claims the standard layout, but with the same weights its output differs, "
            "so an export would be another model. Leave `layout` unset.",
        )


def splits_as_it_says(builder: BlockBuilder, lab: Lab) -> None:
    """If it states a split, two tensor-parallel ranks give one process's gradients and terms."""
    if builder.split(SHAPES[0]) is not None:
        lab.on_ranks(2, _compare_split, builder)


def _compare_split(builder: BlockBuilder, lab: Lab) -> None:
    for shape in SHAPES:
        Trial(reference("mesh.tp=2").mesh.options, shape, lab, builder).compare(
            "That is under mesh.tp=2. The Split must cut every parameter of a branch that belongs to some heads or "
            "features, and a branch may take no statistic over the features that are cut."
        )


class _OwnToken(TorchAttention):
    """Attention in which each token sees only itself. Its query and key show in the result, and so their rotation."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        return query + (key + value).repeat_interleave(query.shape[2] // key.shape[2], dim=2)


def _cases(builder: BlockBuilder, lab: Lab, attention: AttentionBackend | None = None) -> Iterator[_Case]:
    """One in fp32 for each family of model."""
    for shape in SHAPES:
        local = local_model(shape, builder, attention=attention, registry=lab.registry)
        scramble(local.weights)
        yield _Case.of(local.model)


def _output(returned: Tensor | Output) -> Tensor:
    return returned.x if isinstance(returned, Output) else returned


def _difference(found: dict[str, Tensor], wanted: dict[str, Tensor], where: tuple[slice, ...] = ()) -> str | None:
    """The name of the first result that differs."""
    differing = (name for name in wanted if not relative_error(found[name][where], wanted[name][where]) < TOLERANCE)
    return next(differing, None)


CHECKS = (
    runs_under_every_policy,
    cannot_see_the_future,
    mixes_only_through_attention,
    depends_only_on_its_arguments,
    asks_for_what_it_reads,
    keeps_the_layout_that_it_claims,
    splits_as_it_says,
)
