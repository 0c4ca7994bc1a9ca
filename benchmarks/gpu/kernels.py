"""Each kernel's time, against a copy of as many bytes and against the same function under `torch.compile`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from gpu.timing import backward_of, copy_bandwidth, seconds
from torch.nn import functional as F

from turnout.api import (
    GATED,
    AdamRates,
    AdamState,
    DropoutSite,
    Head,
    Kernels,
    NormWeights,
    Quantized,
    Rotation,
    rotary_angles,
    unpack,
)
from turnout.base.hardware import find_device
from turnout_plugins.kernels import activation, quantized, rope
from turnout_plugins.kernels.native import NativePreview
from turnout_plugins.kernels.support import Support

BF16, FP32 = torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NATIVE, REFERENCE = NativePreview(support=Support(gpu=True, dtypes=(BF16, FP32))), Kernels()


@dataclass
class Workload:
    """One pass of one operation."""

    name: str
    bytes: int
    """What the kernel reads and writes of its large tensors."""
    native: Callable
    make_rival: Callable
    """Gives PyTorch's counterpart of `native`."""


def compiled(function, *arguments):
    torch.compiler.reset()
    # A backward pass that is repeated cannot overwrite what the forward pass kept.
    torch._functorch.config.donated_buffer = False
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"
    return partial(torch.compile(function, backend=backend, dynamic=False, fullgraph=True), *arguments)


def norms(random, elements, width, rms=False, rate=0.0, residual=FP32):
    rows = elements // width
    x, branch = (random(1, rows, width, dtype=dtype).requires_grad_() for dtype in (residual, BF16))
    gain = random(width).requires_grad_()
    shift = None if rms else random(width).requires_grad_()
    index = torch.arange(rows, device=x.device)
    dropout = DropoutSite(index[:1], index[None], index[1], rate) if rate else None
    inputs, grads = [p for p in (x, branch, gain, shift) if p is not None], [x.detach() + 1, branch.detach() + 1]

    def run(kernels):
        return kernels.add_norm(x, branch, dropout, NormWeights(gain, shift, 1e-5, rms), BF16)

    name = f"{'Dropout + add' if rate else 'Add'} + {'RMSNorm' if rms else 'LayerNorm'}, {width}"
    name += ", bf16 residual" if residual == BF16 else ""
    native, rival = partial(run, NATIVE), partial(compiled, run, REFERENCE)
    # An fp32 stream is kept for the backward pass as a third bf16 tensor.
    yield Workload(name, 2 * x.nbytes + (2 + (residual == FP32)) * branch.nbytes, native, rival)
    backward = partial(backward_of, inputs=inputs, grads=grads)
    yield Workload(f"{name}, backward", 2 * x.nbytes + 3 * branch.nbytes, backward(native), lambda: backward(rival()))


def activations(random, elements, width, gated=False):
    grad, up = (random(elements // width, width) for _ in range(2))
    other = random(*up.shape) if gated else random(width)
    arguments = (up, other, None, activation.KINDS["swiglu"]) if gated else (up, None, other, activation.KINDS["gelu"])

    def plain(up, other):
        return (F.silu(other.float()) * up if gated else F.gelu(up.float() + other)).to(BF16)

    def plain_backward(up, other):
        """Like the kernel, it makes the activation again."""
        hidden, pull_back = torch.func.vjp(plain, up, other)
        return hidden, *pull_back(grad)

    name, size = f"{'SwiGLU' if gated else 'Bias + GELU'}, {width}", (2 + gated) * up.nbytes
    yield Workload(name, size, partial(activation.activate, *arguments), partial(compiled, plain, up, other))
    grads = (grad, torch.empty_like(other), None) if gated else (grad, None, torch.empty_like(other))
    native = partial(activation.activate_backward, grad, *arguments, torch.empty_like(up), *grads)
    yield Workload(f"{name}, backward", 2 * size, native, partial(compiled, plain_backward, up, other))


def rotations(random, elements):
    qkv = random(1, elements // (8 * 6 * 128), 8, 6, 128)
    positions = torch.arange(qkv.shape[1], device=qkv.device)[None] % 8192
    separate = [part.contiguous() for part in unpack(qkv)]
    angles = Rotation(positions, rotary_angles(positions.new_ones(()), 128, 5e5))

    def plain(qkv):
        query, key, value = unpack(qkv)
        return *(REFERENCE.rope(part, angles) for part in (query, key)), value.contiguous()

    name, size = "RoPE, 32 + 8 + 8 heads of 128", 2 * qkv.nbytes
    yield Workload(name, size, partial(rope.split_heads, qkv, *angles), partial(compiled, plain, qkv))
    leaf, native = qkv.detach().requires_grad_(), partial(rope.join_heads, *separate, *angles)
    yield Workload(f"{name}, backward", size, native, lambda: backward_of(compiled(plain, leaf), [leaf], separate))


def normed_heads(random, elements):
    qkv, gains = random(1, elements // (8 * 6 * 128), 8, 6, 128), [random(128), random(128)]
    positions = torch.arange(qkv.shape[1], device=qkv.device)[None] % 8192
    angles = Rotation(positions, rotary_angles(positions.new_ones(()), 128, 1e6))
    grads, inputs = [part.contiguous() for part in unpack(qkv)], [x.requires_grad_() for x in (qkv, *gains)]

    def run(kernels):
        heads = kernels.normed_heads(qkv, *(NormWeights(gain, None, 1e-6, True) for gain in gains), angles)
        return [part.contiguous() for part in heads]

    name, native, rival = (
        "QK-norm + RoPE, 32 + 8 + 8 heads of 128",
        partial(run, NATIVE),
        partial(compiled, run, REFERENCE),
    )
    yield Workload(name, 2 * qkv.nbytes, native, rival)
    backward, size = partial(backward_of, inputs=inputs, grads=grads), 3 * qkv.nbytes - grads[2].nbytes
    yield Workload(f"{name}, backward", size, backward(native), lambda: backward(rival()))


def joins(random, elements):
    separate = [random(1, elements // (3 * 768), 12, 64) for _ in range(3)]

    def plain(*separate):
        return torch.stack(separate, dim=3)

    native, rival = partial(rope.join_heads, *separate, None, None, 1.0), partial(compiled, plain, *separate)
    yield Workload("Join attention's gradients", 6 * separate[0].nbytes, native, rival)


def losses(random, elements, size):
    width = size + -size % 64
    logits = random(4 * elements // width, width)
    columns, grad = torch.arange(width, device=logits.device), random(dtype=FP32)
    labels = torch.randint(size, (len(logits),), device=logits.device)

    def plain(logits):
        masked = logits.float().masked_fill(columns >= size, -torch.inf)
        lse, hit = masked.logsumexp(1, keepdim=True), columns == labels[:, None]
        return lse - logits.gather(1, labels[:, None]), (((masked - lse).exp() - hit.float()) * grad).to(BF16)

    native = partial(NATIVE.cross_entropy, logits, Head(logits, size), labels, None, grad)
    yield Workload(
        f"Cross-entropy and its gradient, {size}", 2 * logits.nbytes, native, partial(compiled, plain, logits)
    )


def in_fp8(name, size, native, plain, likes, dtype):
    """`native` takes a target for each of the tensors that `plain` gives, which PyTorch then casts and transposes."""
    scale = likes[0].new_full((), 2.0**-4, dtype=FP32)
    layouts = [[torch.empty_like(x, dtype=dtype), x.new_empty(x.shape[::-1], dtype=dtype)] for x in likes]
    targets = [list(Quantized(*both, scale, torch.zeros_like(scale), None)) for both in layouts]

    def cast(x):
        values = (x.float() / scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
        return values, values.T.contiguous(), x.abs().max()

    def rival():
        results = plain()
        return [cast(x) for x in results[: len(likes)]], results[len(likes) :]

    size += sum(2 * x.numel() for x in likes)
    return Workload(f"{name}, to fp8 and its transpose", size, partial(native, *targets), partial(compiled, rival))


def fp8_casts(random, elements, width=2048):
    x = random(elements // width, width)
    yield in_fp8(f"Cast, {width}", x.nbytes, lambda into: quantized.quantize(x, into, False), lambda: [x], [x], E4M3)


def fp8_activations(random, elements, kind, width=8192):
    (grad, up), number = (random(elements // width, width) for _ in range(2)), activation.KINDS[kind]
    gate = random(*up.shape) if kind in GATED else None
    inputs, name = [x for x in (up, gate) if x is not None], f"{'GELU' if gate is None else 'SwiGLU'}, {width}"

    def plain(up, gate=None):
        return REFERENCE.activate(up, gate, kind)

    def backward(into_up, into_gate=()):
        quantized.activate_backward_quantized(grad, up, gate, number, None, None, into_up, into_gate)

    forward, size = partial(quantized.activate_quantized, up, gate, number), len(inputs) * up.nbytes
    yield in_fp8(name, size, forward, lambda: [plain(*inputs)], [up], E4M3)
    size += grad.nbytes
    yield in_fp8(f"{name}, backward", size, backward, lambda: torch.func.vjp(plain, *inputs)[1](grad), inputs, E5M2)


def updates(random, elements):
    tensors = [[random(elements // 32, dtype=FP32).abs() for _ in range(32)] for _ in range(4)]
    one = tensors[0][0].new_ones(())
    state = AdamState(*tensors[:3], [one.clone() for _ in range(32)])
    arguments = state, tensors[3], AdamRates(3e-4, 0.9, 0.95, 0.1, 1e-8), one, one == 0
    native, rival = partial(NATIVE.adamw, *arguments), partial(REFERENCE.adamw, *arguments)
    yield Workload("AdamW (PyTorch's is its fused kernel)", 7 * 4 * elements, native, lambda: rival)


GROUPS = [
    partial(norms, width=768),
    partial(norms, width=2048, rate=0.1),
    partial(norms, width=7168),
    partial(norms, width=8192, rms=True, residual=BF16),
    partial(norms, width=16384, rms=True),
    partial(activations, width=3072),
    partial(activations, width=14336, gated=True),
    rotations,
    normed_heads,
    joins,
    partial(losses, size=50257),
    partial(losses, size=128256),
    updates,
]
FP8_GROUPS = [
    fp8_casts,
    partial(fp8_activations, kind="gelu"),
    partial(fp8_activations, kind="swiglu"),
]


def workloads(device, elements, groups):
    def random(*shape, dtype=BF16):
        return torch.randn(shape, device=device, dtype=dtype)

    for group in groups:
        yield from group(random, elements)


def table(device, elements):
    bandwidth = copy_bandwidth(device, elements)
    yield ["Kernel", "Turnout", f"Share of a copy's {bandwidth / 1e9:,.0f} GB/s", "Compiled PyTorch", "Speed-up"]
    fp8 = device == "cpu" or "fp8" in find_device(device).matmuls
    for work in workloads(device, elements, GROUPS + FP8_GROUPS * fp8):
        ours, theirs = seconds(work.native), seconds(work.make_rival())
        share = work.bytes / ours / bandwidth
        yield [work.name, f"{ours * 1e6:,.0f} µs", f"{share:.0%}", f"{theirs * 1e6:,.0f} µs", f"{theirs / ours:.2f}"]
