"""Checks of the kinds that only give values, and of every component's options."""

import json
import math

from turnout.base.hardware import GPUS, find_device
from turnout.contracts.options import Options
from turnout.contracts.precision import DTYPE_NAMES, Precision, PrecisionPolicy
from turnout.contracts.schedule import Schedule
from turnout.testing.fixtures import expect


def options_survive_a_record(component: Options) -> None:
    """Its options load again from a run's recipe.yaml."""
    recorded = json.loads(json.dumps(component.model_dump(mode="json")))
    expect("name" not in recorded, "An option may not be called 'name': that key selects the component.")
    expect(type(component).model_validate(recorded) == component, f"They differ once written as {recorded}.")


def gives_known_dtypes(policy: PrecisionPolicy) -> None:
    """It gives bf16, fp16 or fp32 for each part, on a CPU and on GPUs that are not here."""
    for device in (find_device("cpu"), *GPUS.values()):
        precision = policy.build(device)
        expect(isinstance(precision, Precision), f"build returned {precision!r}, not a turnout.api.Precision.")
        for part, dtype in vars(precision).items():
            expect(dtype in DTYPE_NAMES, f"On {device.name}, {part} is {dtype}.")


def gives_usable_factors(schedule: Schedule) -> None:
    """Each step's factor is finite and not negative, whichever steps came before."""
    for steps in (1, 2, 100, 101, 1000):
        forward = [schedule.factor(step, steps) for step in range(1, steps + 1)]
        for step, factor in reversed(list(enumerate(forward, start=1))):
            expect(math.isfinite(factor) and factor >= 0, f"At step {step} of {steps} it is {factor}.")
            expect(schedule.factor(step, steps) == factor, "It keeps state, which a resumed run would not have.")


OPTION_CHECKS = (options_survive_a_record,)
PRECISION_CHECKS = (gives_known_dtypes,)
SCHEDULE_CHECKS = (gives_usable_factors,)
