"""One check from start to end. It makes the plan that `train` would make, and then sizes that."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from turnout.base.arithmetic import divisors
from turnout.base.errors import UserError
from turnout.base.hardware import World
from turnout.base.units import size
from turnout.checkpoints.format import State, list_checkpoints
from turnout.commands.check.memory import estimate_memory
from turnout.commands.check.preflight import Memory, Preflight, Target
from turnout.commands.check.share import Share
from turnout.commands.check.target import target_device, target_world
from turnout.commands.check.trace import model_to_trace
from turnout.commands.check.traffic import estimate_traffic
from turnout.contracts.partitioner import Partitioner, Sampling
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.agreement import agreed_tokenizer
from turnout.data.corpus import Data, open_data
from turnout.launch.folder import RunFolder
from turnout.model.experts import experts_to_deal
from turnout.model.initial import distributions
from turnout.recipe.recipe import Recipe
from turnout.training.branching import plan_ahead
from turnout.training.header import describe, remarks
from turnout.training.plan import Plan
from turnout.training.resume import check_same_run

_TIGHT = 0.9
"""Beyond this share of a device's memory, its context and the allocator's gaps may not fit in the rest."""


def inspect_run(recipe: Recipe, nodes: int, nproc: int, gpu: str | None, gibibytes: float | None) -> Preflight:
    settings, world = recipe.settings, target_world(nodes, nproc)
    device, notes = target_device(settings.device, world, gpu, gibibytes)
    plan = plan_ahead(recipe, world, device, open_data=open_data if settings.data.train else _no_data)
    state, resolved = _partitioner(plan, {}).state_dict(), plan.to_dict()
    model, without_memory = model_to_trace(plan)
    distributions(model)
    if plan.layout.expert_shards > 1:
        experts_to_deal(model, plan.layout.expert_shards)
    share, memory = Share.of(plan, model), None
    try:
        with without_memory:
            memory = estimate_memory(plan, model, share)
    except Exception as error:
        notes.append(
            "Warning: memory is not estimated. Run on tensors that have no values, a plugin raised "
            f"{type(error).__name__}: {error}"
        )
    parameters = sum(map(math.prod, share.whole.values()))
    return Preflight(
        target=Target(nodes, nproc, device.type, device.name, device.memory),
        mesh=plan.layout.axes,
        parameters=parameters,
        active_parameters=parameters - plan.cost.inactive_parameters,
        tokens_per_step=plan.step_tokens,
        tokens=plan.tokens_through(plan.recipe.settings.train.steps),
        epochs=plan.epochs if plan.data.train else None,
        micro_batch=plan.micro_batch,
        micro_batches=share.passes,
        memory=memory,
        fits=memory.peak <= device.memory if memory else None,
        communication=estimate_traffic(plan, share),
        resume_nodes=list(_resume_nodes(plan, state)),
        header=describe(plan, parameters),
        recipe=resolved,
        notes=[*notes, *remarks(plan), *_about_saved_run(plan), *(_about_memory(plan, memory) if memory else ())],
    )


def _no_data(recipe: Recipe, *, seq_len: int, model_tokenizer: Tokenizer | None, vocab_size: int | None) -> Data:
    """Stands in for the data of a recipe that names none. A tokenizer is fetched only if its size is needed."""
    tokenizer = model_tokenizer if vocab_size else agreed_tokenizer(recipe, [], model_tokenizer)
    if not (vocab_size := vocab_size or (tokenizer.vocab_size if tokenizer else None)):
        raise recipe.error("model.vocab_size", "nothing tells its size. Set it, or data.train or data.tokenizer.")
    return Data(recipe, [], [], [], seq_len, vocab_size, tokenizer, "", [])


def _partitioner(plan: Plan, state: dict[str, Any]) -> Partitioner:
    if plan.data.train:
        return plan.partitioner(state)
    settings = plan.recipe.settings
    batch = settings.train.global_batch
    one_epoch = Sampling(settings.train.steps * batch, batch, settings.seed, settings.data.shuffle)
    return plan.recipe.partitioner.options.build(one_epoch, plan.layout.data, state)


def _resume_nodes(plan: Plan, state: dict[str, Any]) -> Iterator[int]:
    """Asks the mesh and the partitioner about each node count whose data ranks would divide the global batch."""
    batch, nproc = plan.recipe.settings.train.global_batch, plan.world.ranks_per_node
    for data_ranks in divisors(batch):
        nodes, spare = divmod(data_ranks * plan.world.size // plan.layout.data.size, nproc)
        if spare:
            continue
        try:
            layout = plan.recipe.mesh.options.layout(World(nodes, nproc), plan.shape, plan.block.split(plan.shape))
            _partitioner(replace(plan, layout=layout), state)
        except UserError:
            continue
        yield nodes


def _about_saved_run(plan: Plan) -> Iterator[str]:
    """What a launch would make of the newest checkpoint in `run_dir`. Its tensors are not read."""
    run_dir = plan.recipe.settings.run_dir
    if not (plan.data.train and (saved := list_checkpoints(RunFolder(run_dir).checkpoints))):
        return
    try:
        state = State.read(saved[-1])
        check_same_run(plan, state)
        plan.partitioner(state.partitioner)
    except (OSError, ValueError):
        yield f"Warning: {saved[-1]} is damaged."
    except UserError as error:
        yield f"Warning: train would not resume. {error}"
    else:
        yield f"{run_dir} holds this run at step {state.step:,}, and train would go on from there."


def _about_memory(plan: Plan, memory: Memory) -> Iterator[str]:
    if plan.compile:
        yield "Memory is traced without the compiler, which usually keeps less."
    if memory.peak <= _TIGHT * plan.device.memory:
        return
    remedies = []
    if memory.parts["weights"] + memory.parts["optimizer"] < plan.device.memory / 2:
        remedies += ["a lower train.micro_batch"] * (plan.micro_batch > 1)
        remedies += ["train.activation_checkpointing=true"] * (not plan.recipe.settings.train.activation_checkpointing)
    verdict = "does not fit in" if memory.peak > plan.device.memory else "leaves little of"
    yield (
        f"Warning: a peak of {size(memory.peak)} {verdict} the {size(plan.device.memory)} that a rank has. "
        f"Try {', '.join([*remedies, 'more ranks'])}, or dividing the model further in `mesh`."
    )
