"""A check in words, under the header that `turnout train` would print."""

from turnout.base.units import size
from turnout.commands.check.preflight import Memory, Preflight

_PARTS = {
    "weights": "stored weights",
    "optimizer": "optimizer state",
    "working_weights": "weights cast or gathered",
    "gradients": "gradients",
    "activations": "activations",
    "workspace": "workspace",
    "communication": "communication buffers",
}
_PURPOSES = {
    "keys_and_values": "keys and values",
    "features": "tensor-parallel",
    "stages": "between stages",
    "tokens": "tokens to experts",
}


def rows(found: Preflight) -> dict[str, str]:
    """A text for each topic."""
    steps, sent = found.tokens // found.tokens_per_step, found.communication
    purposes = ", ".join(f"{_PURPOSES.get(purpose, purpose)} {size(count)}" for purpose, count in sent.items())
    return found.header | {
        "tokens": f"{found.tokens:,} in {steps:,} steps of {found.tokens_per_step:,}, "
        f"each in {found.micro_batches:,} pass(es) on each rank",
        "traffic": f"a rank sends {size(sum(sent.values()))} a step: {purposes}" if sent else "none",
        "resumes on": f"{', '.join(map(str, found.resume_nodes))} node(s) of {found.target.nproc} rank(s)",
        "memory": _memory(found.memory, found.target.memory) if found.memory else "not estimated",
    }


def _memory(memory: Memory, available: int) -> str:
    table = [
        ("", "at the peak", "at most"),
        *((name, size(memory.parts[part]), size(memory.largest[part])) for part, name in _PARTS.items()),
    ]
    lines = [
        f"{size(memory.peak)} of a rank's {size(available)} ({memory.peak / available:.0%}), during {memory.moment}",
        *(f"  {name:<24}{now:>12}{most:>12}" for name, now, most in table if most != size(0)),
        f"a save during training holds {size(memory.checkpoint_copy)} more on the host",
    ]
    return "\n".join(lines)
