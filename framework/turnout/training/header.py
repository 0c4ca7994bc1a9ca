"""A plan in words: the header of a launch."""

from collections import defaultdict
from typing import Any

from turnout.contracts.precision import DTYPE_NAMES
from turnout.recipe.recipe import RECORD
from turnout.training.plan import Plan


def describe(plan: Plan, parameters: int) -> dict[str, str]:
    """A line for each topic, which together name every plugin and kernel that was chosen."""
    recipe, shape, world = plan.recipe, plan.shape, plan.world
    resolved, train = plan.to_dict(), plan.recipe.settings.train
    dtypes = {part: DTYPE_NAMES[dtype] for part, dtype in plan.precision.dtypes.items()}
    operations = defaultdict(list)
    for operation, kernel in plan.kernels.items():
        operations[kernel].append(operation)
    ranks = f"{world.nodes} node(s) x {world.ranks_per_node} rank(s) on " if world.size > 1 else ""
    extras = {"compiled": plan.compile, "activation checkpointing": train.activation_checkpointing}
    rows = {
        "run": str(recipe.settings.run_dir),
        "versions": ", ".join(f"{name} {number}" for name, number in resolved[RECORD]["versions"].items()),
        "device": f"{ranks}{plan.device.type} ({plan.device.name})",
        "model": f"{parameters:,} parameters: {shape.n_layers} layers, width {shape.d_model}, {shape.n_heads} heads, "
        f"{shape.norm}, {shape.mlp}, {shape.positions} positions, vocabulary {shape.vocab_size:,}",
        "data": _data(plan) if plan.data.train else "not checked, since the recipe names none (data.train)",
        "batch": f"{train.global_batch} x {shape.seq_len} tokens a step, at most {plan.micro_batch} samples a pass"
        + "".join(f", {name}" for name, used in extras.items() if used),
        "length": f"{train.steps:,} steps, {plan.tokens_through(train.steps):,} tokens",
        "precision": f"{recipe.precision.name}: "
        + (dtypes["compute"] if len(set(dtypes.values())) == 1 else _pairs(dtypes))
        + (f", projections in {plan.precision.matmul}" if plan.precision.matmul else ""),
        "mixin": plan.mixin.name,
        **{kind: _component(resolved[kind]) for kind in ("block", "loss")},
        "kernels": "; ".join(f"{kernel}: {', '.join(names)}" for kernel, names in operations.items()),
        "mesh": f"{recipe.mesh.name}: "
        + (_pairs({axis: size for axis, size in plan.layout.axes.items() if size > 1}) or "one process"),
        **{kind: _component(resolved[kind]) for kind in ("partitioner", "optimizer", "schedule")},
    }
    if plan.parent:
        rows["parent"] = f"{plan.parent.path}, after {plan.before.tokens:,} tokens"
    if recipe.adapter:
        rows["adapter"] = _component(resolved["adapter"])
    if recipe.adapter or train.freeze:
        learning = sum(part.trainable for part in (plan.cost.embeddings, *plan.cost.blocks))
        rows["trains"] = f"{learning:,} parameters of the blocks and embeddings ({learning / parameters:.1%})"
    if recipe.callbacks:
        rows["callbacks"] = ", ".join(callback.name for callback in recipe.callbacks)
    if recipe.loggers:
        rows["logger"] = ", ".join(logger.name for logger in recipe.loggers)
    return rows


def remarks(plan: Plan) -> list[str]:
    """What a user might not expect of a plan."""
    notes = [*plan.data.notes, *plan.data.reading.repeats(plan.recipe.settings.train.steps)]
    notes += plan.block.remarks()
    notes += (f"Warning: {failure}" for failure in plan.recipe.registry.failures)
    if unread := plan.unread_keys:
        notes.append(
            f"Warning: the recipe sets {', '.join(unread)}, which the block {plan.recipe.block.name} never reads."
        )
    if plan.recipe.adapter and plan.origin is None:
        notes.append("Warning: the adapter is trained on frozen random weights. model.init_from names a trained model.")
    made_for = plan.mixin.options.build(plan.precision).dtype
    if made_for not in plan.precision.dtypes.values():
        notes.append(
            f"The mixin {plan.mixin.name} sets no dtype: matmuls run in "
            f"{DTYPE_NAMES[plan.precision.compute]}, which precision.dtype changes."
        )
    return notes


def _data(plan: Plan) -> str:
    data = plan.data
    text = f"{data.tokens:,} tokens ({plan.epochs:,.2f} epochs), {data.validation_tokens:,} for validation"
    return text + (f", tokenizer {data.tokenizer.name}" if data.tokenizer else "")


def _component(resolved: dict[str, Any]) -> str:
    name = resolved["name"].removeprefix("turnout/")
    options = _pairs({key: value for key, value in resolved.items() if key != "name" and value is not None})
    return f"{name}: {options}" if options else name


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items())
