"""CUDA graphs, on an imitation that is as strict as a graph: it repeats the recorded calls on the recorded memory."""

from dataclasses import replace

import pytest
import torch

from tests.mesh.blocks import ReportingBuilder
from tests.support.commands import write_recipe
from tests.support.models import local_model, random_batch, small_shape
from turnout import UserError
from turnout.api import IGNORE, Mixin, Objective, World, internals
from turnout.base.cuda_graphs import Rehearsal
from turnout.base.hardware import find_device
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.graphed import GraphedModel
from turnout.training.plan import make_plan
from turnout.training.step import train_step


class Recording(internals.OperatorMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            # `.data` shares the memory, and lets autograd go on as if nobody else held the tensor.
            held = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, result))
            self.calls.append((operator, *held))
        return result

    @torch.no_grad()
    def replay(self):
        """No Python code of the model runs, and each number that was not a tensor stays as it was."""
        for operator, args, kwargs, result in self.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(internals.tree_leaves(result), internals.tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)
                else:
                    assert old == new


class Imitation:
    def __init__(self, wait=None, pays=True):
        self.rehearsal = Rehearsal(wait, pays)

    def rehearse(self, function):
        return function(), self.rehearsal

    def capture(self, function):
        with Recording() as recording:
            result = function()
        return result, recording.replay


def job_for(recipe, overrides, graphs=None, required=False):
    job = assemble(make_plan(load_recipe(recipe, overrides), World(), find_device("cpu")))
    return replace(job, model=GraphedModel(job.model, job.gpt.terms, graphs, required=required)) if graphs else job


def batch_at(shape, step):
    batch = random_batch(shape, 12, seed=step)
    batch.labels[0, :step] = IGNORE
    return batch


def curve(job, steps=7):
    return [train_step(job, n, batch_at(job.plan.shape, n)).outcome().metrics for n in range(1, steps + 1)]


@pytest.mark.parametrize(
    "changes",
    [
        "model.dropout=0.1 train.micro_batch=5",
        "mixin=fp16 mixin.growth_interval=2 optimizer=muon",
        "block=standard loss=torch_crossentropy model.positions=rope model.window=5",
        "train.activation_checkpointing=true model.mlp=swiglu model.qk_norm=head",
    ],
)
def test_replayed_steps_are_the_steps_that_python_would_have_run(tmp_path, changes):
    recipe = write_recipe(tmp_path)
    plain, graphed = job_for(recipe, changes.split()), job_for(recipe, changes.split(), Imitation())
    assert curve(graphed) == curve(plain)
    assert graphed.model.replays == 5
    for found, expected in zip(graphed.model.weights, plain.model.weights, strict=True):
        assert torch.equal(found.values, expected.values)


def test_a_replay_gives_a_blocks_terms_for_the_current_step_in_the_same_gradient_memory():
    shape = small_shape(dropout=0.1)
    plain, inner = (local_model(shape, ReportingBuilder()) for _ in range(2))
    graphed, addresses = GraphedModel(inner, inner.model.terms, Imitation(), required=True), []
    for step in range(1, 6):
        results = []
        for model, gpt in ((plain, plain.model), (graphed, inner.model)):
            gpt.step.fill_(step)
            objective = Objective(Mixin(torch.float32), torch.tensor(50.0 + step))
            results.append((*model.forward_backward([batch_at(shape, step)], objective), gpt.terms.take()))
        torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
        addresses.append([grad.data_ptr() for grad in results[1][1]])
    assert addresses[2] == addresses[3] == addresses[4]


@pytest.mark.parametrize("graphs", [Imitation(wait="block.py:7"), Imitation(pays=False)])
def test_auto_goes_on_without_a_graph_that_cannot_be_made_or_would_not_pay(tmp_path, graphs):
    recipe = write_recipe(tmp_path)
    job = job_for(recipe, [], graphs)
    assert curve(job, 4) == curve(job_for(recipe, []), 4)
    assert job.model.replays == 0


def test_a_required_graph_names_the_line_that_prevents_it(tmp_path):
    with pytest.raises(UserError, match=r"waits for the GPU at block\.py:7"):
        curve(job_for(write_recipe(tmp_path), [], Imitation(wait="block.py:7"), required=True))


def test_a_graph_that_is_asked_for_and_cannot_be_made_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"train\.cuda_graph.*not on a GPU"):
        job_for(write_recipe(tmp_path), ["train.cuda_graph=true"])
