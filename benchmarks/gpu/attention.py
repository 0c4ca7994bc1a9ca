"""Attention's forward and backward passes, by back end and mask."""

from contextlib import nullcontext
from functools import partial

import torch
from gpu.timing import backward_of, seconds
from torch.nn.attention import SDPBackend, sdpa_kernel

from turnout.api import Mask, Precision, UserError
from turnout.base.hardware import find_device
from turnout.registry.kernels import resolve
from turnout_plugins.blocks.standard import Standard

CHOICES = {
    "`auto`": ("auto", nullcontext),
    "Flash only": ("torch", partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)),
    "`xformers`": ("xformers", nullcontext),
}


def cell(device, choice, inputs, mask):
    *qkv, grad = inputs
    option, restriction = CHOICES[choice]
    try:
        backend = resolve("block", Standard(attention=option), find_device(device), Precision()).attention_backend()
        with restriction():
            forward = partial(backend.attend, *qkv, mask)
            return f"{(seconds(forward) + seconds(backward_of(forward, qkv, grad))) * 1e6:,.0f} µs"
    except UserError:
        return "not available"


def table(device, shapes):
    yield ["Batch, length, heads, head size", "Mask", *CHOICES]
    for shape in shapes:
        inputs = [torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=n < 3) for n in range(4)]
        batch, length, *_ = shape
        starts = (torch.arange(length, device=device) // 300 * 300).repeat(batch, 1)
        for name, mask in {"causal": Mask(), "documents of 300": Mask(0, starts)}.items():
            yield [", ".join(map(str, shape)), name, *(cell(device, choice, inputs, mask) for choice in CHOICES)]
