"""Each CPU kernel on sizes, strides and options drawn from a seed, against its reference in float64."""

import random
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tests.support.attention import dense_attention
from tests.support.kernels import CPU, REFERENCE, cpu_tensors_go_to, head, rotation
from turnout.api import (
    GATED,
    IGNORE,
    AdamRates,
    AdamState,
    DropoutSite,
    ExpertWeights,
    Kernels,
    Mask,
    NormWeights,
    Projection,
    unpack,
)
from turnout_plugins.kernels import attention
from turnout_plugins.kernels.cpu.launches import Launches
from turnout_plugins.kernels.cpu.library import Library

DTYPES = (torch.float32, torch.bfloat16)
TOLERANCE = {torch.float32: 4e-6, torch.bfloat16: 1e-2}
EMULATED_AVX512 = (f"-I{Path(__file__).with_name('avx512')}", "-D__SSE2__", "-D__AVX512F__", "-D__AVX512BF16__", "-O1")
"""Compiler flags for the AVX-512 bf16 code, on intrinsics written in plain C++."""


def kernels_built_with(flags):
    """The ops run on a library with these flags."""
    return cpu_tensors_go_to(Launches(Library(flags)))


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)

    def size(self, most, least=1):
        """As often small as large, and often beside a multiple of a vector or a panel."""
        size = round(least * (most / least) ** self.random()) if self.random() < 0.6 else self.randint(least, most)
        if self.random() < 0.3:
            size = round(size / 16) * 16 + self.choice([-1, 0, 0, 1])
        return min(max(size, least), most)

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self.generator).to(dtype)

    def maybe(self, value):
        return value if self.random() < 0.6 else None

    def integers(self, below, *shape):
        return torch.randint(below, shape, generator=self.generator)

    def strided(self, *shape, dtype):
        """A view with gaps, whose last axis is dense and whose other axes lie in any order. The gaps hold NaN."""
        order = [*self.sample(range(len(shape) - 1), len(shape) - 1), len(shape) - 1]
        gaps = [self.choice([0, 0, 1, 3]) for _ in shape]
        whole = torch.full([shape[axis] + gaps[axis] for axis in order], torch.nan, dtype=dtype)
        view = whole.permute(*map(order.index, range(len(shape))))[tuple(slice(gap, None) for gap in gaps)]
        return view.copy_(self.normal(*shape))


def assert_close(actual, expected, dtype, floor=1e-3):
    """By relative L2 error. `floor` is a size for each element, for tensors whose true value is near zero."""
    assert actual.shape == expected.shape
    scale = max(float(expected.detach().norm()), floor * expected.numel() ** 0.5)
    error = float((actual.detach().double() - expected.detach()).norm())
    assert error <= TOLERANCE[dtype] * scale, f"error {error / scale:.2e} in {tuple(actual.shape)}, {dtype}"


def widened(value):
    if isinstance(value, torch.Tensor):
        return value.detach().double() if value.is_floating_point() else value
    return torch.float64 if isinstance(value, torch.dtype) else value


def compare(draw, native, reference, arguments, dtype):
    """The outputs that `reference` gives, and the gradient of every floating-point argument."""
    results, seeds = [], None
    for function, values in ((reference, list(map(widened, arguments))), (native, arguments)):
        inputs = [v.requires_grad_() for v in values if isinstance(v, torch.Tensor) and v.is_floating_point()]
        outputs = function(*values)
        outputs = [out for out in (outputs[:2] if isinstance(outputs, tuple) else [outputs]) if out is not None]
        seeds = seeds or [draw.normal(*out.shape, dtype=dtype) for out in outputs]
        grads = torch.autograd.grad(outputs, inputs, [s.to(out.dtype) for s, out in zip(seeds, outputs, strict=True)])
        results.append([*outputs, *grads])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, dtype, floor=1)


def compare_method(draw, call, arguments, dtype):
    """`call` takes kernels and then the arguments."""
    compare(draw, partial(call, CPU), partial(call, REFERENCE), arguments, dtype)


def add_norm(draw, dtype):
    shape = (draw.size(3), draw.size(70), draw.size(300, least=8))
    parameter, residual = draw.choice([dtype, torch.float32]), draw.choice([dtype, torch.float32])
    x, branch, rms = draw.normal(*shape, dtype=residual) + 2, draw.normal(*shape, dtype=dtype), draw.random() < 0.5
    site = DropoutSite(
        draw.integers(2**32, shape[0]), draw.integers(5000, *shape[:2]), draw.integers(50), draw.uniform(0, 0.8)
    )
    gain, dropout = draw.normal(shape[2], dtype=parameter), draw.maybe(site)
    shift = None if rms else draw.maybe(draw.normal(shape[2], dtype=parameter))

    def both(kernels, x, branch, gain, shift, dtype):
        return kernels.add_norm(
            x, branch, None if branch is None else dropout, NormWeights(gain, shift, 1e-5, rms), dtype
        )

    call, arguments = draw.choice(
        [
            (both, [x, branch, gain, shift, dtype]),
            (both, [x, branch, gain, shift, dtype]),
            (both, [x, None, gain, shift, dtype]),
            (lambda kernels, x, *weights: kernels.norm(x, NormWeights(*weights, 1e-5, rms)), [x, gain, shift]),
            (lambda kernels, x, branch: kernels.add(x, branch, dropout), [x, branch]),
            (lambda kernels, branch: kernels.dropout(branch, site), [branch]),
        ]
    )
    compare_method(draw, call, arguments, dtype)


def activate(draw, dtype):
    shape, kind = (
        (draw.size(3), draw.size(40), draw.size(300)),
        draw.choice(["gelu", "gelu_tanh", "swiglu", "geglu", "relu2"]),
    )
    up, gate = 3 * draw.normal(*shape, dtype=dtype), 3 * draw.normal(*shape, dtype=dtype) if kind in GATED else None
    compare_method(draw, lambda kernels, *inputs: kernels.activate(*inputs, kind), [up, gate], dtype)


def mlp(draw, dtype):
    width, hidden, kind = (
        draw.size(50, least=8),
        draw.size(300, least=8),
        draw.choice(["gelu", "gelu_tanh", "swiglu", "geglu", "relu2"]),
    )

    def projection(inputs, outputs):
        return [draw.normal(outputs, inputs, dtype=dtype) / inputs**0.5, draw.maybe(draw.normal(outputs, dtype=dtype))]

    def call(kernels, x, *weights):
        up, down, *gate = (Projection(*weights[n : n + 2]) for n in range(0, len(weights), 2))
        return kernels.mlp(x, up, gate[0] if gate else None, down, kind)

    arguments = [draw.normal(draw.size(3), draw.size(40), width, dtype=dtype), *projection(width, hidden)]
    compare_method(
        draw, call, arguments + projection(hidden, width) + projection(width, hidden) * (kind in GATED), dtype
    )


def routed(draw, dtype):
    experts, options = draw.size(70), (draw.choice(["softmax", "sigmoid"]), draw.random() < 0.5)
    active, bias = draw.size(min(experts, 9)), draw.maybe(draw.normal(experts, dtype=dtype) / experts)

    def call(kernels, logits):
        chosen, weights, shares, lse = kernels.route(logits, active, *options, bias)
        return torch.cat([chosen, weights, shares, lse[..., None]], dim=-1)

    compare_method(draw, call, [2 * draw.normal(draw.size(3), draw.size(30), experts)], torch.float32)


def mixture(draw, dtype):
    """Some experts are busy and some idle, and a token may name one twice."""
    experts, tokens, active, width, hidden = draw.size(24), draw.size(90, least=2) - 2, *map(draw.size, (4, 40, 70))
    chosen = torch.minimum(*draw.integers(experts, 2, tokens, active))
    kind, fused = draw.choice(["gelu", "gelu_tanh", "swiglu", "geglu", "relu2"]), draw.random() < 0.6
    groups = CPU.group(chosen, experts)
    assert all(map(torch.equal, groups, REFERENCE.group(chosen, experts)))

    def call(kernels, x, weights, up, down, gate):
        method = kernels.experts if fused else partial(Kernels.experts, kernels)
        return method(x, weights, groups, ExpertWeights(up, gate, down), kind)

    sizes = (hidden, width), (width, hidden), (hidden, width)
    up, down, gate = (draw.normal(experts, *size, dtype=dtype) / size[1] ** 0.5 for size in sizes)
    inputs = draw.normal(tokens, width, dtype=dtype), draw.maybe(draw.normal(tokens, active) / active)
    compare_method(draw, call, [*inputs, up, down, gate if kind in GATED else None], dtype)


def rotary(draw, dtype):
    qkv = draw.normal(draw.size(3), draw.size(30), draw.size(3), 2 + draw.size(3), 2 * draw.size(40), dtype=dtype)
    size = draw.choice([qkv.shape[-1], 2 * draw.size(qkv.shape[-1] // 2)])
    angles = rotation(
        draw.integers(draw.size(5000), *qkv.shape[:2]), size, draw.choice([1e4, 5e5]), draw.choice([1, 1.2])
    )
    compare_method(draw, lambda kernels, x: kernels.rope(x, angles), [qkv.flatten(2, 3).clone()], dtype)

    def packed(qkv):
        rotated = REFERENCE.rope(qkv[:, :, :, :-1].flatten(2, 3), angles).unflatten(2, (qkv.shape[2], -1))
        return torch.cat([rotated, qkv[:, :, :, -1:]], dim=3)

    compare(draw, lambda qkv: CPU.rope(qkv, angles), packed, [qkv], dtype)


def projection(draw, dtype):
    inputs, outputs = draw.size(200), draw.size(200)
    x, weight = (
        draw.normal(draw.size(2), draw.size(200), inputs, dtype=dtype),
        draw.normal(outputs, inputs, dtype=dtype),
    )
    compare(draw, CPU.linear, REFERENCE.linear, [x, weight, draw.maybe(draw.normal(outputs, dtype=dtype))], dtype)


def matmul(draw, dtype):
    """One size is large, to cross the blocks into which each is cut."""
    rows, depth, columns = draw.sample([draw.size(4000), draw.size(1000), draw.size(40)], 3)
    left, right = (
        draw.strided(m, n, dtype=dtype) if draw.random() < 0.5 else draw.strided(n, m, dtype=dtype).T
        for m, n in ((rows, depth), (depth, columns))
    )
    expected, total = left.double() @ right.double(), draw.normal(rows, columns)
    for out in (torch.empty(rows, columns, dtype=dtype), torch.empty(rows, columns)):
        CPU.matmul(left, right, out)
        assert_close(out, expected, out.dtype, floor=1)
    for out in (total.to(dtype, copy=True), total):
        summed = expected + out
        CPU.matmul(left, right, out, add=True)
        assert_close(out, summed, out.dtype, floor=1)


def draw_mask(draw, batch, queries, keys):
    offset = draw.choice([0, keys - queries, keys, draw.randint(-queries - 2, keys + 2)])
    starts = (draw.integers(keys + 8, batch, 3) - 4).sort().values[:, draw.integers(3, queries).sort().values]
    return Mask(offset, starts if draw.random() < 0.5 else None)


def attend(draw, dtype):
    batch, kv_heads, group, head_dim = draw.size(2), draw.size(2), draw.size(3), draw.size(80)
    queries, keys = draw.size(220), draw.size(700)
    query = draw.strided(batch, queries, kv_heads * group, head_dim, dtype=dtype)
    key, value = (draw.strided(batch, keys, kv_heads, head_dim, dtype=dtype) for _ in range(2))
    backend = attention.NativeAttention()
    mask = backend.serve(replace(draw_mask(draw, batch, queries, keys), window=draw.maybe(draw.size(300))), query)

    lse, expected = (
        backend.forward(query, key, value, mask)[1],
        dense_attention(*map(widened, (query, key, value)), mask)[1],
    )
    assert torch.equal(lse == -torch.inf, expected == -torch.inf)
    assert_close(lse.nan_to_num(neginf=0), expected.nan_to_num(neginf=0), torch.float32, floor=1)
    compare(draw, backend.attend, lambda *parts: dense_attention(*parts)[0], [query, key, value, mask], dtype)


def attend_packed(draw, dtype):
    qkv = draw.strided(draw.size(2), draw.size(220), draw.size(3), 2 + draw.size(3), draw.size(64), dtype=dtype)
    arguments = [qkv, draw_mask(draw, len(qkv), qkv.shape[1], qkv.shape[1])]
    native = attention.NativeAttention().attend_packed
    compare(draw, native, lambda qkv, mask: dense_attention(*unpack(qkv), mask)[0], arguments, dtype)


def score(draw, dtype):
    rows, size, first_id = draw.size(40), draw.size(3000, least=2), draw.choice([0, 100])
    logits = 3 * draw.normal(rows, size + draw.choice([0, 1, 47]), dtype=dtype)
    logits[:, size:] = torch.nan
    labels = draw.integers(size + 2 * first_id, rows).masked_fill(draw.integers(5, rows) == 0, IGNORE)
    rows = head(size, first_id, draw.choice([None, 4.0, 30.0]))
    lse = CPU.logsumexp(logits, rows)
    assert_close(lse, REFERENCE.logsumexp(logits.double(), rows), torch.float32, floor=1)

    arguments = [logits, rows, labels, draw.choice([None, lse + 0.5]), draw.maybe(torch.tensor(0.37))]
    wide = list(map(widened, arguments))
    assert_close(CPU.cross_entropy(*arguments), REFERENCE.cross_entropy(*wide), torch.float32, floor=1)
    assert_close(logits.nan_to_num(1), wide[0].nan_to_num(1), dtype, floor=0.01)


def update(draw, _):
    sizes = [draw.size(80_000) for _ in range(draw.size(4))]
    values, grads, first, second = ([draw.normal(size) for size in sizes] for _ in range(4))
    tensors = [values, grads, first, [x.square() for x in second], [draw.integers(100).float() for _ in sizes]]
    expected = [[x.clone() for x in part] for part in tensors]
    options = (
        AdamRates(0.1, 0.9, 0.95, draw.choice([0.0, 0.1]), 1e-8),
        torch.tensor(3.0),
        torch.tensor(draw.random() < 0.2),
    )
    for kernels, (values, grads, *state) in ((CPU, tensors), (REFERENCE, expected)):
        kernels.adamw(AdamState(values, *state), grads, *options)
    for index in (0, 2, 3, 4):
        for actual, wanted in zip(tensors[index], expected[index], strict=True):
            assert_close(actual, wanted.double(), torch.float32, floor=1)


CASES = (add_norm, activate, mlp, rotary, projection, matmul, attend, attend_packed, score, update, routed, mixture)


def run_case(case, seed):
    try:
        case(Draw(seed), DTYPES[seed % 2])
    except Exception as error:
        error.add_note(f"in run_case({case.__name__}, {seed}), on {torch.get_num_threads()} threads")
        raise
