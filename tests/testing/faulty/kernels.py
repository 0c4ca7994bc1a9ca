from dataclasses import replace

import torch
from torch.nn import functional as F

import turnout
from turnout.api import Kernels, TorchAttention

PLAIN = Kernels()


def overriding(operation, function):
    return type("Wrong", (Kernels,), {"__module__": __name__, operation: staticmethod(function)})()


def straight_through(up, gate, kind):
    return PLAIN.activate(up, gate, kind).detach() + (up - up.detach()) * (1 if gate is None else gate)


def in_place(x, branch, dropout):
    total = PLAIN.add(x, branch, dropout)
    x.data.copy_(total.detach())
    return total


def without_autocast(x, weight, bias=None):
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight, bias)


def as_if_contiguous(x, norm):
    return PLAIN.norm(x.as_strided(x.shape, x.contiguous().stride()), norm)


def whole_blocks(up, gate, kind):
    return PLAIN.activate(up, gate, kind) * (torch.arange(up.shape[-1]) < up.shape[-1] // 16 * 16)


def from_position_zero(x, rotation):
    return PLAIN.rope(x, rotation._replace(positions=rotation.positions - rotation.positions[:, :1]))


class CausalOnly(TorchAttention):
    def attend(self, query, key, value, mask):
        return super().attend(query, key, value, replace(mask, starts=None))


class Tanh(Kernels):
    def activate(self, up, gate, kind):
        return super().activate(up, gate, "gelu_tanh" if kind == "gelu" else kind)


@turnout.hookimpl
def turnout_kernels():
    yield turnout.Component("tanh", "Approximates GELU unasked", Tanh)


FAULTS = {
    "approximates": (Tanh(), "activate, in fp32 on cpu, for gelu, gives a result that is"),
    "gradient": (overriding("activate", straight_through), "gives the gradient of fp32"),
    "no gradient": (overriding("norm", lambda x, norm: PLAIN.norm(x, norm).detach()), "without its gradient"),
    "tail": (overriding("activate", whole_blocks), "gives a result that is"),
    "eps": (overriding("norm", lambda x, norm: PLAIN.norm(x, norm._replace(eps=1e-5))), "norm, in fp32"),
    "dtype": (overriding("norm", lambda x, norm: PLAIN.norm(x, norm).float()), "in bf16 .* gives fp32 .* gives bf16"),
    "strides": (overriding("norm", as_if_contiguous), "with strided inputs"),
    "autocast": (overriding("linear", without_autocast), "linear, in bf16 autocast"),
    "in place": (overriding("add", in_place), "writes to an input"),
    "own mask": (overriding("dropout", lambda x, site: F.dropout(x, site.rate)), "the mask of dropout_mask"),
    "positions": (overriding("rope", from_position_zero), "positions that do not start at 0"),
    "documents": (overriding("attention_backend", CausalOnly), "for document masks"),
    "never adds": (overriding("matmul", lambda left, right, out, add: PLAIN.matmul(left, right, out)), "add=True"),
    "cap": (
        overriding("cross_entropy", lambda x, head, *rest: PLAIN.cross_entropy(x, replace(head, cap=None), *rest)),
        "cap=2.0",
    ),
    "never skips": (overriding("adamw", lambda *most: PLAIN.adamw(*most[:-1], torch.tensor(False))), "skip=True"),
}
