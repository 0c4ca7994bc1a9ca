from dataclasses import replace

import torch
import torch.distributed as dist

from turnout.api import Layout, LocalModel, Mesh, MeshBuilder, Mixin, Precision


class Replica(LocalModel):
    """Plain data parallelism, with a fault."""

    def __init__(self, model, device, fault):
        if fault == "fp32 parameters":
            model.precision = Precision(compute=model.precision.compute)
        elif fault == "no embedding":
            model.with_embedding = lambda context, embedding: context
        elif fault == "no terms":
            model.terms.gather = lambda returned, context, grad: returned if torch.is_tensor(returned) else returned.x
        super().__init__(model, device)
        self.fault, self.calls, self.kept = fault, 0, None
        self.weights = [replace(weight, owned=fault == "owners" or dist.get_rank() == 0) for weight in self.weights]
        if fault == "thaws":
            self.weights = [replace(weight, trainable=True) for weight in self.weights]

    def refresh(self):
        self.calls += 1
        if self.fault != "stale weights" or self.calls == 1:
            super().refresh()

    def forward_backward(self, batches, objective):
        if self.fault == "no masks":
            batches = [replace(batch, starts=None) for batch in batches]
        elif self.fault == "no scale":
            objective = replace(objective, mixin=Mixin(torch.float32))
        elif self.fault == "own count":
            objective = replace(objective, tokens=2.0 * sum(batch.labels.numel() for batch in batches) * torch.ones(()))
        loss, grads = super().forward_backward(batches, objective)
        for grad in grads if self.fault != "unreduced" else ():
            summed = grad.to(self.model.precision.parameter if self.fault == "narrow reduction" else torch.float32)
            dist.all_reduce(summed)
            grad.copy_(summed / 2 if self.fault == "mean" else summed)
        if self.fault == "old gradients":
            grads = self.kept = [new + old for new, old in zip(grads, self.kept, strict=True)] if self.kept else grads
        return loss, grads


class Builder(MeshBuilder):
    fault: str

    def layout(self, world, shape, split):
        return Layout({"dp": world.size}, world)

    def build(self, layout, device, precision):
        fault = self.fault

        class Replicas(Mesh):
            def shard(self, model):
                return Replica(model, device.torch, fault)

        return Replicas()


FAULTS = {
    fault: (Builder(fault=fault), message)
    for fault, message in {
        "unreduced": "must reduce gradients",
        "mean": "not as a mean",
        "owners": "Set Weight.owned on exactly one",
        "stale weights": "bring every working copy up to date",
        "old gradients": "Start each call from zero",
        "no scale": "under a loss scale",
        "no masks": "with document masks",
        "own count": "Leave the division to the objective",
        "no terms": "returned named terms",
        "no embedding": "GPT.with_embedding",
        "thaws": "Copy it to Weight.trainable",
        "fp32 parameters": "Follow model.precision",
        "narrow reduction": "Reduce in precision.reduction",
    }.items()
}
