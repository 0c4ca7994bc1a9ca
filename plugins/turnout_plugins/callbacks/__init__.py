"""The built-in callbacks."""

from collections.abc import Iterable

from turnout import Component, hookimpl


@hookimpl
def turnout_callback() -> Iterable[Component]:
    yield Component("samples", "Text from fixed prompts", f"{__name__}.samples:Samples")
    yield Component("layer_stats", "Weight, gradient and update norms", f"{__name__}.layer_stats:LayerStats")
    yield Component("profile", "A trace of chosen steps", f"{__name__}.profile:Profile")
    yield Component("early_stop", "Stops when the validation loss no longer falls", f"{__name__}.early_stop:EarlyStop")
    yield Component("tasks", "Scores on tasks of lm-evaluation-harness", f"{__name__}.tasks:Tasks")
