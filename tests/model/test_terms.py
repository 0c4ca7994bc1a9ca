"""Named terms from blocks and losses, against the same objective written by hand."""

import pytest
import torch
from torch.nn import functional as F

from tests.mesh.blocks import ReportingBuilder, ZLoss
from tests.support.commands import read_metrics
from tests.support.models import local_model, random_batch, relative_error, small_shape
from turnout import UserError, evaluate, train
from turnout.api import IGNORE, Mixin, Objective
from turnout.training.assembly import recomputed

SHAPE = small_shape(dropout=0.1)


def by_hand(gpt, batch):
    """Each term's mean over the labeled tokens, and the gradients of the objective."""
    context, real, terms = gpt.context(batch), batch.labels != IGNORE, {"z": 0, "size": 0, "even": 0}
    x = gpt.dropout(gpt.tokens.weight[batch.tokens] + gpt.positions.weight, context)
    context = gpt.with_embedding(context, x)
    for block in gpt.blocks.values():
        x, losses, figures = block(x, context)
        for name, values in (losses | figures).items():
            terms[name] = terms[name] + values[real].float().mean()
    logits = 2 * torch.tanh(F.linear(gpt.norm(x), gpt.projection)[real] / 2)
    terms |= {"logit_z": 0.1 * logits.logsumexp(1).square().mean(), "loss": F.cross_entropy(logits, batch.labels[real])}
    objective = sum(value for name, value in terms.items() if name != "even")
    return terms, torch.autograd.grad(objective, list(gpt.parameters()))


class Scaled(Mixin):
    def pre_backward(self, loss):
        return 64 * loss

    def get_grad_div_scale(self):
        return 64.0


@pytest.mark.parametrize(("micro_batch", "mode"), [(5, "eager"), (2, "eager"), (2, "recomputed"), (5, "compiled")])
def test_losses_join_the_objective_and_figures_do_not(micro_batch, mode):
    local, batch = local_model(SHAPE, ReportingBuilder(), ZLoss()), random_batch(SHAPE, 5)
    batch.labels[0], batch.labels[1, 3:] = IGNORE, IGNORE
    local.model.step.fill_(3)
    terms, expected = by_hand(local.model, batch)
    for block in local.model.blocks.values():
        if mode == "recomputed":
            block.forward = lambda *inputs, forward=block.forward: recomputed(forward, *inputs)
        elif mode == "compiled":
            block.compile(backend="aot_eager", fullgraph=True)
    tokens = (batch.labels != IGNORE).sum().float()
    loss, grads = local.forward_backward(batch.split(micro_batch), Objective(Scaled(torch.float32), tokens))
    found = {name: total / tokens for name, total in (local.model.terms.take() | {"loss": loss}).items()}
    torch.testing.assert_close(found, terms, rtol=1e-5, atol=0)
    assert max(relative_error(grad / 64, wanted) for grad, wanted in zip(grads, expected, strict=True)) < 1e-5


PLUGIN = """
import torch, turnout
from turnout.api import Output
from turnout_plugins.blocks.optimized import Optimized, OptimizedBlock
class Block(OptimizedBlock):
    def forward(self, x, context):
        each = torch.ones(x.shape[:2])
        return Output(super().forward(x, context) * (1 + context.step / 10), {terms})
class Builder(Optimized):
    def build(self, shape, layer, attention): return Block(shape, layer, attention)
@turnout.hookimpl
def turnout_block(): yield turnout.Component("own", "", Builder)
"""


def own_block(recipe, terms):
    (path := recipe.with_name("own.py")).write_text(PLUGIN.format(terms=terms))
    return f"plugins={path}", "block=own"


def test_the_metrics_have_each_name_and_evaluation_sees_the_saved_step(recipe):
    plugin = own_block(recipe, "losses={'constant': 3 * each}, figures={'now': context.step * each}")
    train(recipe, *plugin, "data.val_fraction=0.1", "train.stop_at=3", quiet=True)
    train(recipe, *plugin, "data.val_fraction=0.1", "train.micro_batch=5", quiet=True)
    lines = read_metrics(recipe.parent / "run")
    assert [(line["constant"], line["now"]) for line in lines] == [(6, 2 * step) for step in range(1, 9)]
    assert lines[0]["loss"] < 6
    assert evaluate(recipe.parent / "run", plugin[0]).val_loss == pytest.approx(lines[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("losses={'mean': x.mean()}", r"'mean' has the shape \[\]"),
        ("figures={'lr': each}", "'lr', a name that the metrics have"),
        ("figures={'late': each} if context.step > 2 else None", "'late', which it did not at the first step"),
    ],
)
def test_a_term_that_would_differ_between_meshes_is_refused(recipe, terms, message):
    with pytest.raises(UserError, match=message):
        train(recipe, *own_block(recipe, terms), quiet=True)
