"""Adapters with one mistake each."""

import torch

from turnout.api import Normal
from turnout_plugins.adapters.lora import LoRA, LowRankAdapter


class Faulty(LoRA):
    fault: str

    def build(self, target):
        adapter = FaultyAdapter(target, 4, 2.0, 0.0)
        adapter.fault = self.fault
        if self.fault in ("starts moved", "starts dead"):
            adapter.initial = dict.fromkeys(adapter.initial, Normal(std=0.1 * (self.fault == "starts moved")))
        return adapter


class FaultyAdapter(LowRankAdapter):
    def forward(self, project, x):
        out = super().forward(project, x)
        return torch.dropout(out, 0.1, self.training) if self.fault == "own dropout" else out

    def merge(self, projection):
        merged = super().merge(projection)
        if self.fault == "merges twice":
            return super().merge(merged)
        return merged._replace(weight=merged.weight * 1.0001) if self.fault == "all rows" else merged

    def low_rank(self):
        pairs = super().low_rank()
        return pairs if self.fault != "no scale" else [pair._replace(scale=1.0) for pair in pairs]

    def split(self, axis):
        return {} if self.fault == "uncut" else super().split(axis)


FAULTS = {
    fault: (Faulty(fault=fault), message)
    for fault, message in {
        "starts moved": "before it has learnt anything",
        "starts dead": "Every gradient is zero",
        "merges twice": "generation and export would give another model",
        "all rows": "changes queries or values too",
        "no scale": "PEFT would load another model",
        "own dropout": "use `InputDropout`",
        "uncut": "`split` must name each parameter",
    }.items()
}
