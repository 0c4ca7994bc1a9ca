"""The bytes that one rank sends in a step, from the values in the mesh's `Layout`.

A gather or a scattered sum over n ranks sends (n - 1) / n of the whole tensor, and a sum that all get sends twice
that. Sums of a few numbers, such as the loss, are left out.
"""

from turnout.commands.check.share import Share
from turnout.training.plan import Plan

_FP32 = 4


def estimate_traffic(plan: Plan, share: Share) -> dict[str, int]:
    """By purpose, for the rank that sends most."""
    ranks = (_traffic(plan, share, place) for place in range(plan.layout.stages))
    return {purpose: round(sent) for purpose, sent in max(ranks, key=lambda sent: sum(sent.values())).items() if sent}


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks


def _traffic(plan: Plan, share: Share, place: int) -> dict[str, float]:
    layout, precision, shape, passes = plan.layout, plan.precision, plan.shape, share.passes
    shards, ways = layout.parameter_shards, share.ways
    replicas = layout.data.size * layout.sequence_shards // shards
    first, last = place == 0, place == layout.stages - 1
    held, layers = share.held(place), sum(map(len, share.layers(place)))
    # What a rank sends to gather or to scatter each parameter once, and what it stores of one that learns.
    moved = {name: _others(share.parts(name)) * share.elements([name]) for name in held}
    stored = {name: share.learning([name]) / share.parts(name) for name in held}
    elements, ends = sum(moved.values()), sum(moved[name] for name in share.ends(place))
    learning = sum(count for name, count in moved.items() if name not in share.frozen)
    compute, reduction = precision.compute.itemsize, precision.reduction.itemsize
    forwards = 2 if plan.recipe.settings.train.activation_checkpointing else 1
    tokens = passes * share.samples * share.length

    # Without `keeps_gathered`, a block is gathered for each forward and each backward pass.
    gathered = elements if layout.keeps_gathered else passes * (2 * elements - ends)
    # Gradients wait for the last micro-batch only where they can be added up in fp32.
    sums = 1 if reduction == _FP32 else passes
    scatters = sums if layout.keeps_gathered else passes
    # Those of whole parameters are summed over the tensor-parallel ranks, and tied ones over the pipeline's ends.
    shared = 2 * _others(ways) * sum(stored[name] for name in held if name not in share.cut)
    if layout.stages > 1 and (first or last):
        shared += sum(stored[name] for name in {*share.embedding} & {*share.head})

    keys_and_values = 2 * tokens * shape.n_kv_heads * shape.head_dim // ways * compute
    split = plan.block.split(shape)
    # Each pass through a branch gathers its input and scatters its output. The embedding and the loss do one each.
    features: float = layers * 2 * len(split.branches if split else ()) * (forwards + 1) * compute
    features += 2 * _FP32 * first + 2 * compute * last
    if plan.device.type == "cpu":
        features *= 1.5  # Half of these are scattered sums, and gloo gives each to all ranks first.
    blocks = (plan.cost.blocks[layer] for stage in share.layers(place) for layer in stage)
    routed = tokens * shape.d_model * sum(mixture.active for block in blocks for mixture in block.mixtures)
    edges = 2 * len(share.layers(place)) - first - last
    return {
        "weights": gathered * precision.parameter.itemsize,
        "gradients": (scatters * learning + 2 * _others(replicas) * sums * sum(stored.values()) + shared) * reduction,
        # They travel again for the backward pass, and their gradients go home.
        "keys_and_values": (layout.sequence_shards - 1) * layers * (forwards + 2) * keys_and_values,
        "features": _others(ways) * tokens * shape.d_model * features,
        # Under an even load: to their experts and back, in each forward pass and in the backward pass.
        "tokens": _others(layout.expert_shards) * 2 * (forwards + 1) * routed * compute,
        "stages": edges * tokens // ways * plan.cost.carried_width * precision.residual.itemsize,
    }
