"""What to change when a run does not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from turnout.base.errors import RunError, is_out_of_memory
from turnout.training.plan import Plan
from turnout.training.sizing import usable_memory


@contextmanager
def memory_advice(plan: Plan) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise
        raise RunError(f"Out of memory at {plan.micro_batch} sample(s) a pass. {remedy(plan)}\n{error}") from error


def remedy(plan: Plan) -> str:
    """Settings whose estimate fits the device. They at least halve the activations, since the estimate may be low."""
    footprint, logits = plan.footprint, plan.recipe.loss.options.holds_logits
    recomputes = plan.recipe.settings.train.activation_checkpointing
    state, usable = footprint.state() + footprint.pipeline(plan.rank_batch), usable_memory(plan.device)
    room = min(usable - state, plan.micro_batch * footprint.sample(recompute=recomputes, logits=logits) // 2)
    for recompute in (recomputes, True):
        if (samples := room // footprint.sample(recompute=recompute, logits=logits)) >= 1:
            also = " train.activation_checkpointing=true" * (recompute and not recomputes)
            return f"Set train.micro_batch={samples}{also}, which should fit. The run stays the same."
    times = max(2, -(-(state + footprint.sample(recompute=True, logits=logits)) // max(1, usable)))
    return (
        f"No train.micro_batch is likely to fit. Use {times * plan.world.size} ranks or more with "
        "train.activation_checkpointing=true, and mesh.cp if the samples are long; `turnout check` sizes that. "
        "A fine-tune also needs less with adapter=lora."
    )
