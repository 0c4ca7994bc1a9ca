import torch

from turnout.api import Optimizer, OptimizerBuilder


class Momentum(Optimizer):
    """Right, unless it has a fault."""

    def __init__(self, weights, fault, peak):
        self.weights, self.fault, self.peak, self.steps = weights, fault, peak, 0
        self.state = {weight.name: {"momentum": torch.zeros_like(weight.values)} for weight in weights}

    def step(self, grads, lr, divisor, skip):
        if skip and self.fault != "never skips":
            return
        self.steps += 1
        for weight, grad in zip(self.weights, grads, strict=True):
            update = self.state[weight.name]["momentum"].lerp_(grad if self.fault == "scaled" else grad / divisor, 0.5)
            update = self.changed(weight, update) * (self.peak if self.fault == "peak lr" else lr)
            if self.fault == "rebinds":
                weight.values.data = weight.values - update
            else:
                weight.values.sub_(update)

    def changed(self, weight, update):
        match self.fault:
            case "norm of the shard":
                return update / update.norm()
            case "mean of the shard":
                return update - update.mean() / 2
            case "size of the shard":
                return update / max(weight.values.shape)
            case "empty shard":
                return update.clamp(max=1e9 + float(update.abs().max()))
            case "hidden count":
                return update / self.steps
            case "none":
                whole = weight.gather(update, holder=weight.holders - 1)
                update = torch.empty_like(update)
                weight.scatter(None if whole is None else whole / whole.norm(), update, holder=weight.holders - 1)
        return update


class Builder(OptimizerBuilder):
    fault: str = "none"

    def build(self, weights, precision):
        return Momentum(weights, self.fault, self.lr)


FAULTS = {
    fault: (Builder(fault=fault), message)
    for fault, message in {
        "scaled": "loss scale changed the update",
        "never skips": "skipped step left a trace",
        "peak lr": "Use the `lr` that each step is given",
        "rebinds": "bound to new memory",
        "hidden count": "Keep step counts in `state`",
        "norm of the shard": "On shards, .* differs.*Weight.gather",
        "mean of the shard": "On shards, .* differs.*Weight.gather",
        "size of the shard": "On shards, .* differs.*Weight.shape",
        "empty shard": "may have no elements",
    }.items()
}
