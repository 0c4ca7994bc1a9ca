"""One step from an imported model, on this process or on a rank. It does not import Transformers, which is slow."""

import torch
import torch.distributed as dist

from tests.checkpoints.huggingface.families import LENGTH
from tests.support.models import relative_error
from turnout.api import Batch, Mixin, Objective, Weight, World
from turnout.base.collective import sum_over_ranks
from turnout.base.hardware import find_device
from turnout.checkpoints.origin import open_pretrained
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan

WINDOWS = torch.randint(256, (4, LENGTH + 1), generator=torch.Generator().manual_seed(0))


def settings_for(model, tokens):
    sizes = [f"model.seq_len={LENGTH}", f"train.global_batch={len(WINDOWS)}", "device=cpu", "precision.dtype=fp32"]
    return [f"model.init_from={model}", f"data.train={tokens}", *sizes]


def gradient_errors(settings, gradients, loss, *mesh):
    """The relative error of the loss and of each gradient, given a model whose weights are the right gradients."""
    world = World(1, dist.get_world_size(), dist.get_rank()) if mesh else World()
    job = assemble(make_plan(load_recipe("base", [*settings, *mesh]), world, find_device("cpu", world)))
    data, tokens = job.plan.layout.data, torch.tensor(float(WINDOWS[:, 1:].numel()))
    batch = Batch.from_windows(WINDOWS.chunk(data.size)[data.rank])
    share, grads = job.model.forward_backward(batch.split(1), Objective(Mixin(torch.float32), tokens))

    wholes = [Weight(w.name, w.shape, torch.empty(w.shape), (0,) * len(w.shape)) for w in job.model.weights]
    open_pretrained(gradients).load(wholes)
    errors = {"loss": abs(float(sum_over_ranks(share) / tokens) / loss - 1)}
    for weight, grad, whole in zip(job.model.weights, grads, wholes, strict=True):
        errors[weight.name] = relative_error(grad, weight.part(whole.values), floor=float(whole.values.norm()))
    return errors
