"""Mixins, partitioners, precision policies, schedules, sources and loggers."""

import itertools
import time

import numpy as np
import torch

from turnout.api import (
    DataSource,
    Logger,
    LoggerBuilder,
    Mixin,
    MixinBuilder,
    Precision,
    PrecisionPolicy,
    Schedule,
    TokenStream,
)
from turnout_plugins.mixins import FP16
from turnout_plugins.partitioners.builders import Reserved


def changed(builder, **methods):
    """A builder whose products have other methods, each made from the product."""

    class Changed(builder):
        def build(self, *arguments):
            product = super().build(*arguments)
            for name, method in methods.items():
                object.__setattr__(product, name, method(product))
            return product

    return Changed()


class Plain(MixinBuilder):
    def build(self, precision):
        return Mixin(precision.compute)


def running_mean(mixin):
    def should_skip_step(norm):
        mixin.mean = 0.9 * getattr(mixin, "mean", 1.0) + 0.1 * norm
        return not norm < 10 * mixin.mean

    return should_skip_step


def counting(deal):
    steps = itertools.count(1)
    return lambda step, rank: deal(next(steps), rank)


def shuffled_afresh(partitioner):
    ids = np.random.default_rng().permutation(101)
    return lambda positions: ids[positions % 101]


class Wide(PrecisionPolicy):
    def build(self, device):
        return Precision(reduction=torch.float64)


class Meddling(PrecisionPolicy):
    def build(self, device):
        if torch.distributed.is_initialized():
            torch.set_float32_matmul_precision("high")
        return Precision()


def schedule(function):
    return type("Wrong", (Schedule,), {"__module__": __name__, "factor": staticmethod(function)})()


class Stream(TokenStream):
    name, length = "counting", 1000

    def __init__(self, fault):
        self.fault, self.position, self.buffer = fault, 0, np.empty(1000, np.int64)
        self.ids = np.random.default_rng().permutation(1000) if fault == "shuffles" else np.arange(1001)
        self.document_ends = np.array([300, 500, 200, 500]) if fault == "ends by file" else None

    def read(self, start, stop):
        self.position = start
        if self.fault == "seeks":
            time.sleep(1e-4)
            return self.ids[self.position : self.position + stop - start]
        if self.fault == "reuses memory":
            self.buffer[: stop - start] = self.ids[start:stop]
            return self.buffer[: stop - start]
        return self.ids[start : stop + (self.fault == "inclusive")]


class Source(DataSource):
    fault: str

    def open(self, tokenizer):
        return Stream(self.fault)


def logger(write, start=lambda run: None):
    class Wrong(Logger):
        log = staticmethod(write)

        def close(self):
            pass

    class Builder(LoggerBuilder):
        def build(self, run):
            start(run)
            return Wrong()

    return Builder()


_CALLS = itertools.count()

FAULTS = {
    "mixin forgets": (
        changed(FP16, state_dict=lambda mixin: lambda save=mixin.state_dict: save() | {"clean_steps": 0}),
        "loses state on resume",
    ),
    "mixin never divides": (changed(FP16, get_grad_div_scale=lambda _: lambda: 1.0), "get_grad_div_scale gave 1.0"),
    "mixin scales each stage": (
        changed(FP16, pre_backward_by_grad=lambda mixin: lambda tensor, grad: mixin.pre_backward(grad)),
        "already scaled",
    ),
    "mixin detaches": (changed(Plain, pre_backward=lambda _: torch.Tensor.detach), "undetached"),
    "mixin boasts": (changed(Plain, scales_loss=lambda _: True), "never scales the loss"),
    "mixin is poisoned": (changed(Plain, should_skip_step=running_mean), "not finite out of its state"),
    "partitioner repeats": (changed(Reserved, order=lambda _: lambda at: at % 100), "never has 1 of them"),
    "partitioner overlaps": (
        changed(Reserved, deal=lambda partitioner: lambda step, rank, deal=partitioner.deal: deal(step, 0)),
        "repeats or loses samples at step 1",
    ),
    "partitioner counts calls": (changed(Reserved, deal=lambda it: counting(it.deal)), "Compute it from `step`"),
    "partitioner has no seed": (changed(Reserved, order=shuffled_afresh), "from sampling.seed"),
    "precision is fp64": (Wide(), "reduction is torch.float64"),
    "precision meddles": (Meddling(), "for the whole process"),
    "schedule counts calls": (schedule(lambda step, steps: 1 / (1 + next(_CALLS))), "keeps state"),
    "schedule goes negative": (schedule(lambda step, steps: 1 - (step + 1) / steps), "Steps run from 1"),
    "schedule gives tensors": (schedule(lambda step, steps: torch.tensor(1.0)), "Return a float"),
    "source is inclusive": (Source(fault="inclusive"), "leave `stop` out"),
    "source reuses memory": (Source(fault="reuses memory"), "no later read reuses"),
    "source seeks": (Source(fault="seeks"), "several threads"),
    "source shuffles": (Source(fault="shuffles"), "Opened again"),
    "source ends by file": (Source(fault="ends by file"), "start of the whole stream"),
    "logger formats None": (logger(lambda metrics: f"{metrics['loss']:.3f}"), "For an overflow"),
    "logger needs val_loss": (logger(lambda metrics: metrics["val_loss"]), "For a plain step, log raised KeyError"),
    "logger pops": (logger(lambda metrics: metrics.pop("step")), "changed the metrics"),
    "logger starts once": (logger(len, lambda run: (run.folder / "logs").mkdir()), "as a resume does"),
}
