"""Checks of an adapter. They leave its mathematics open, as long as a merged weight can hold it."""

from dataclasses import replace

import torch

from turnout.contracts.batch import IGNORE
from turnout.contracts.mesh import Objective
from turnout.contracts.mixin import Mixin
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.adapter import Adapter, AdapterBuilder
from turnout.model.initial import give_memory, parameters_on_meta
from turnout.model.kernels import Projection
from turnout.model.local import LocalModel
from turnout.model.tuning import ADAPTER, Tuning, adapters
from turnout.testing.fixtures import (
    SHAPES,
    TOLERANCE,
    NotChecked,
    Violation,
    expect,
    local_model,
    random_batch,
    reference,
    relative_error,
    scramble,
)
from turnout.testing.lab import Lab
from turnout.testing.trial import Trial


def starts_as_the_frozen_model(builder: AdapterBuilder, lab: Lab) -> None:
    """At the first step the model computes what it did without it, and its parameters get gradients."""
    for shape in SHAPES:
        adapted, plain = _adapted(builder, shape), local_model(shape)
        scramble([*plain.weights, *(weight for weight in adapted.weights if f".{ADAPTER}." not in weight.name)])
        loss, grads = _step(adapted)
        expect(
            relative_error(loss, _step(plain)[0]) < TOLERANCE,
            "It changes the model before it has learnt anything. Start one factor of its change at zero.",
        )
        expect(any(grad.any() for grad in grads), "Every gradient is zero, so it cannot learn. Zero only one factor.")


def merges_into_the_projection(builder: AdapterBuilder, lab: Lab) -> None:
    """A model with its merged projections computes the same."""
    for shape in SHAPES:
        adapted, plain, batch = _trained(builder, shape), local_model(shape), replace(random_batch(shape), keys=None)
        scramble(plain.weights)
        for name, adapter in adapters(adapted.model).items():
            own = _projection(plain, name)
            for old, new in zip(own, _rebuilt(builder, adapter).merge(own), strict=True):
                if old is not None and new is not None:
                    old.copy_(new)
        error = relative_error(plain.forward([batch]), adapted.forward([batch]))
        expect(
            error < TOLERANCE,
            f"The merged model's loss is {error:.1e} away, so generation and export would give another model. "
            "`merge` must do to the weight and the bias what `forward` does, from the adapter's parameters alone.",
        )


def leaves_other_parts_alone(builder: AdapterBuilder, lab: Lab) -> None:
    """Of a packed projection, it changes only the parts that the recipe chose."""
    model = _trained(builder, SHAPES[1], "key")
    for name, adapter in adapters(model.model).items():
        (part,), own = adapter.target.parts, _projection(model, name)
        changed = (_rebuilt(builder, adapter).merge(own).weight != own.weight).any(1)
        expect(
            not (changed & ~part.spread(torch.ones(part.outputs, 1, dtype=torch.bool))[:, 0]).any(),
            "With `targets: key` it changes queries or values too. Give each of `target.parts` its own parameters, "
            "and place them with `part.spread`.",
        )


def is_the_low_rank_update_that_it_claims(builder: AdapterBuilder, lab: Lab) -> None:
    """If it gives low-rank updates for PEFT, they add up to what it merges."""
    model = _trained(builder, SHAPES[0])
    for name, adapter in adapters(model.model).items():
        if (pairs := (adapter := _rebuilt(builder, adapter)).low_rank()) is None:
            return
        own = _projection(model, name)
        total, merged = own.weight + sum(p.scale * p.part.spread(p.b) @ p.a for p in pairs), adapter.merge(own)
        same_bias = own.bias is None or merged.bias is None or torch.equal(own.bias, merged.bias)
        expect(
            relative_error(total, merged.weight) < TOLERANCE and same_bias,
            "`low_rank` and `merge` give different projections, so PEFT would load another model. Return None from "
            "`low_rank` unless the updates are all that it does.",
        )


def repeats_in_any_precision(builder: AdapterBuilder, lab: Lab) -> None:
    """It runs in bf16, and gives the same step twice."""
    for parameter in (torch.float32, torch.bfloat16):
        model = _trained(builder, SHAPES[1], precision=Precision(torch.bfloat16, parameter))
        expect(
            torch.equal(_step(model)[0], _step(model)[0]),
            "Two passes over one batch differ, so a resume would too. For dropout, use `InputDropout`.",
        )


def divides_as_it_says(builder: AdapterBuilder, lab: Lab) -> None:
    """Two tensor-parallel ranks give one process's loss and gradients."""
    built = adapters(_adapted(builder, SHAPES[0]).model).values()
    if any(adapter.split(axis) is None for adapter in built for axis in (0, 1)):
        raise NotChecked("it states no split, so mesh.tp refuses it.")
    lab.on_ranks(2, _compare_divided, builder)


def _compare_divided(builder: AdapterBuilder, lab: Lab) -> None:
    advice = (
        "Under mesh.tp a projection has a part of its outputs (axis 0) or of its inputs (axis 1), and in the second "
        "case the ranks' outputs are summed. `split` must name each parameter that has that axis."
    )
    try:
        Trial(reference("mesh.tp=2").mesh.options, SHAPES[0], lab, tuning=_tuning(builder, "*")).compare(advice)
    except RuntimeError as error:
        raise Violation(f"It raised {type(error).__name__}: {error} {advice}") from error


def _tuning(builder: AdapterBuilder, targets: str) -> Tuning:
    return Tuning(builder.model_copy(update={"targets": (targets,), "also_train": ()}))


def _adapted(
    builder: AdapterBuilder, shape: ModelShape, targets: str = "*", precision: Precision | None = None
) -> LocalModel:
    return local_model(shape, precision=precision, tuning=_tuning(builder, targets))


def _trained(
    builder: AdapterBuilder, shape: ModelShape, targets: str = "*", precision: Precision | None = None
) -> LocalModel:
    model = _adapted(builder, shape, targets, precision)
    scramble(model.weights)
    return model


def _step(model: LocalModel) -> tuple[torch.Tensor, list[torch.Tensor]]:
    batch = random_batch(model.model.shape)
    return model.forward_backward([batch], Objective(Mixin(torch.float32), (batch.labels != IGNORE).sum().float()))


def _projection(model: LocalModel, name: str) -> Projection:
    values = {weight.name: weight.values for weight in model.weights}
    return Projection(values[f"{name}.weight"], values.get(f"{name}.bias"))


def _rebuilt(builder: AdapterBuilder, adapter: Adapter) -> Adapter:
    """As it is made from a checkpoint, which holds its parameters and nothing else."""
    with parameters_on_meta(seed=1):
        rebuilt = builder.build(adapter.target)
    give_memory(rebuilt, lambda name, _: adapter.get_parameter(name).detach())
    return rebuilt.requires_grad_(False).eval()


CHECKS = (
    starts_as_the_frozen_model,
    merges_into_the_projection,
    leaves_other_parts_alone,
    is_the_low_rank_update_that_it_claims,
    repeats_in_any_precision,
    divides_as_it_says,
)
