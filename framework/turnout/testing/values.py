"""Checks of the kinds that only give values, and of every component's options."""

import json
import math

import torch

from turnout.base.hardware import GPUS, find_device
from turnout.contracts.options import Options
from turnout.contracts.precision import DTYPE_NAMES, Precision, PrecisionPolicy
from turnout.contracts.schedule import Schedule
from turnout.testing.fixtures import expect
from turnout.testing.lab import Lab


def options_survive_a_record(component: Options, lab: Lab) -> None:
    """Its options load again from a run's recipe.yaml."""
    recorded = json.loads(json.dumps(component.model_dump(mode="json")))
    expect("name" not in recorded, "An option may not be called 'name': that key selects the component.")
    expect(type(component).model_validate(recorded) == component, f"They differ once written as {recorded}.")


def gives_known_dtypes(policy: PrecisionPolicy, lab: Lab) -> None:
    """It gives bf16, fp16 or fp32 for each part, on a CPU and on GPUs that are not here."""
    for device in (find_device("cpu"), *GPUS.values()):
        precision = policy.build(device)
        expect(isinstance(precision, Precision), f"build returned {precision!r}, not a turnout.api.Precision.")
        for part, dtype in precision.dtypes.items():
            expect(dtype in DTYPE_NAMES, f"On {device.name}, {part} is {dtype}.")


def changes_no_setting(policy: PrecisionPolicy, lab: Lab) -> None:
    """It only gives dtypes, and leaves PyTorch's settings alone."""
    # A new process shows it whatever this one has already run, and keeps the change to itself.
    lab.on_ranks(2, _build_and_compare_settings, policy)


def _build_and_compare_settings(policy: PrecisionPolicy, lab: Lab) -> None:
    def settings() -> tuple[object, ...]:
        return torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.is_autocast_enabled("cpu")

    before = settings()
    for device in (find_device("cpu"), *GPUS.values()):
        policy.build(device)
    expect(
        settings() == before,
        "build changes PyTorch's default dtype, matmul precision or autocast for the whole process, which no record of "
        "the run would show. Only return a Precision.",
    )


def gives_usable_factors(schedule: Schedule, lab: Lab) -> None:
    """Each step's factor is finite and not negative, whichever steps came before."""
    for steps in (1, 2, 100, 101, 1000):
        decided = schedule.for_run(steps, {})
        forward = [decided.factor(step, steps) for step in range(1, steps + 1)]
        for step, factor in reversed(list(enumerate(forward, start=1))):
            where = f"At step {step} of {steps} it is {factor!r}."
            expect(isinstance(factor, int | float), f"{where} Return a float, which the metrics can hold.")
            expect(math.isfinite(factor) and factor >= 0, f"{where} Steps run from 1 to `steps`, inclusive.")
            expect(
                decided.factor(step, steps) == factor,
                "It keeps state, which a resumed run would not have. Compute the factor from its arguments.",
            )
    expect(any(forward), "It is 0 at every step, so nothing would be learned.")


OPTION_CHECKS = (options_survive_a_record,)
PRECISION_CHECKS = (changes_no_setting, gives_known_dtypes)
SCHEDULE_CHECKS = (gives_usable_factors,)
