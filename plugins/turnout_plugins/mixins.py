"""The built-in optimizer mixins. Only fp16 needs more than the contract's defaults."""

from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from turnout.api import Mixin, MixinBuilder, Precision


class FP32(MixinBuilder):
    """Scales nothing, and skips a step whose gradients are not finite."""

    def build(self, precision: Precision) -> Mixin:
        return Mixin(torch.float32)


class BF16(MixinBuilder):
    """Scales nothing, since bf16 has the range of fp32, and skips a step whose gradients are not finite."""

    def build(self, precision: Precision) -> Mixin:
        return Mixin(torch.bfloat16)


class FP16(MixinBuilder):
    """Multiplies the loss by a scale that is kept as high as the gradients allow."""

    initial_scale: PositiveFloat = 2.0**16
    """The scale at the first step."""
    min_scale: PositiveFloat = 1.0
    """The scale never falls below this."""
    max_scale: PositiveFloat = 2.0**32
    """The scale never grows past this."""
    growth_factor: Annotated[float, Field(gt=1)] = 2.0
    """Applied after `growth_interval` clean steps in a row."""
    backoff_factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Applied at each overflow, once those since the last growth reach `hysteresis`."""
    growth_interval: PositiveInt = 1000
    """Clean steps before the scale grows."""
    hysteresis: PositiveInt = 2
    """Overflows before the scale backs off."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.min_scale <= self.initial_scale <= self.max_scale:
            raise ValueError("initial_scale must lie between min_scale and max_scale")
        return self

    def build(self, precision: Precision) -> Mixin:
        return DynamicLossScale(self)


class DynamicLossScale(Mixin):
    """The scale changes only at the very end of a step, so gradients are divided by the one that made them."""

    scales_loss = True

    def __init__(self, options: FP16) -> None:
        super().__init__(torch.float16)
        self.options = options
        self.scale, self.clean_steps, self.overflows = options.initial_scale, 0, 0
        self._overflowed = False

    def pre_backward(self, loss: Tensor) -> Tensor:
        return loss * self.scale

    def get_grad_div_scale(self) -> float:
        return self.scale

    def should_skip_step(self, grad_norm: Tensor) -> bool:
        self._overflowed = not grad_norm.isfinite()
        return self._overflowed

    def pre_zero_grad(self) -> None:
        options = self.options
        if self._overflowed:
            self.clean_steps, self.overflows = 0, self.overflows + 1
            if self.overflows >= options.hysteresis:
                self.scale = max(self.scale * options.backoff_factor, options.min_scale)
        else:
            self.clean_steps += 1
            if self.clean_steps >= options.growth_interval:
                self.clean_steps = self.overflows = 0
                self.scale = min(self.scale * options.growth_factor, options.max_scale)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean_steps": self.clean_steps, "overflows": self.overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = min(max(state["scale"], self.options.min_scale), self.options.max_scale)
        self.clean_steps, self.overflows = state["clean_steps"], state["overflows"]
