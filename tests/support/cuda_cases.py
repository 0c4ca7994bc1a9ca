"""Each CUDA kernel against its reference in float64, forward and backward. A GPU and the host run the same checks."""

from functools import partial

import torch

from tests.support.kernels import CUDA, REFERENCE, head, rotation
from tests.support.models import relative_error
from turnout.api import GATED, IGNORE, AdamRates, AdamState, DropoutSite, NormWeights, Projection, unpack

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {FP32: 3e-6, FP16: 1e-3, BF16: 6e-3}
"""For the relative error of a whole tensor: a few roundings to the dtype."""


def random(device, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return lambda dtype, *shape: torch.randn(shape, generator=generator, device=device).to(dtype)


def assert_close(actual, expected, dtype):
    for one, wanted in zip(actual, expected, strict=True):
        assert (one is None) == (wanted is None)
        if one is not None:
            assert relative_error(one, wanted) < TOLERANCE[dtype]


def assert_same_function(call, arguments, dtype):
    """`call` takes kernels and then the arguments. Its results, and the gradients of all floating-point tensors."""

    def run(function, cast):
        inputs = [cast(x).detach().requires_grad_() if _is_real(x) else x for x in arguments]
        results = function(*inputs)
        results = list(results) if isinstance(results, tuple) else [results]
        draw = random(results[0].device, seed=1)
        grads = [draw(dtype, *x.shape).to(x.dtype) for x in results]
        return *results, *torch.autograd.grad(results, list(filter(_is_real, inputs)), grads)

    assert_close(run(partial(call, CUDA), lambda x: x), run(partial(call, REFERENCE), torch.Tensor.double), dtype)


def _is_real(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def dropout_site(device, batch, rows, rate):
    keys, positions = 2**32 - 1 - 977 * torch.arange(batch, device=device), torch.arange(5, 5 + rows, device=device)
    return DropoutSite(keys, positions.repeat(batch, 1), torch.tensor(3, device=device), rate) if rate else None


def check_add_norm(device, width, dtype, residual=FP32, parts="x branch gain shift", rate=0.0, rms=False, rows=3):
    """`parts` names the optional tensors that are given."""
    draw, dropout = random(device), dropout_site(device, 2, rows, rate)
    tensors = {"x": 3 + draw(residual, 2, rows, width), "branch": draw(dtype, 2, rows, width)}
    tensors |= {name: draw(dtype, width) for name in ("gain", "shift")}

    def call(kernels, x, branch, gain, shift):
        if gain is None:
            return kernels.dropout(branch, dropout) if x is None else kernels.add(x, branch, dropout)
        if branch is None:
            return kernels.norm(x, NormWeights(gain, shift, 1e-5, rms))
        return kernels.add_norm(x, branch, dropout, NormWeights(gain, shift, 1e-5, rms), branch.dtype)

    assert_same_function(call, [tensor if name in parts.split() else None for name, tensor in tensors.items()], dtype)


def check_block_norm(device, width, dtype, branched=True, rms=False, rows=3):
    """The mean is far from zero, where a 16-bit copy of the stream itself would have lost its differences."""
    draw = random(device)
    x, gain, shift = (1 if rms else 50) + draw(FP32, 2, rows, width), draw(dtype, width), draw(dtype, width)
    branch, dropout = draw(dtype, 2, rows, width) if branched else None, dropout_site(device, 2, rows, 0.1 * branched)

    def call(kernels, x, branch, gain, shift):
        return kernels.add_norm(x, branch, dropout, NormWeights(gain, shift, 1e-5, rms), gain.dtype)

    assert_same_function(call, [x, branch, gain, None if rms else shift], dtype)


def check_activation(device, width, dtype, kind="gelu", biased=True, rows=7):
    """Alone, and inside an MLP, where it adds a bias and is computed again for the last projection's gradient."""
    draw, gated = random(device), kind in GATED
    up, gate = 2 * draw(dtype, rows, width), 2 * draw(dtype, rows, width) if gated else None
    assert_same_function(lambda kernels, *inputs: kernels.activate(*inputs, kind), [up, gate], dtype)

    def call(kernels, x, up, bias, gate, down):
        return kernels.mlp(
            x, Projection(up, bias), Projection(gate, None) if gated else None, Projection(down, None), kind
        )

    first = (
        draw(dtype, width, 8) / 2,
        draw(dtype, width) if biased else None,
        draw(dtype, width, 8) / 2 if gated else None,
    )
    assert_same_function(call, [draw(dtype, rows, 8), *first, draw(dtype, 24, width) / 8], dtype)


def check_rope(device, head_dim, dtype, group=1, first=0, rotated=None, rows=5):
    positions = torch.arange(first, first + 2 * rows, device=device).view(2, rows)
    angles = rotation(positions, rotated or head_dim, magnitude=1.2 if rotated else 1.0)
    heads = random(device)(dtype, 2, rows, 3 * group, head_dim)
    assert_same_function(lambda kernels, x: kernels.rope(x, angles), [heads], dtype)


class Unattended:
    """Stands for attention, and gives back the queries, keys and values that it gets."""

    def __call__(self, query, key, value, context):
        return query, key, value

    def packed(self, qkv, context):
        return unpack(qkv)


def check_heads(device, head_dim, dtype, group=1, positions="learned", rows=9):
    angles = rotation(torch.arange(2 * rows, device=device).view(2, -1), head_dim) if positions == "rope" else None
    qkv = random(device)(dtype, 2, rows, 3, group + 2, head_dim)
    assert_same_function(lambda kernels, qkv: kernels.self_attention(qkv, angles, Unattended(), None), [qkv], dtype)


def check_normed_heads(device, head_dim, dtype, group=1, rotated=None, gains=None, rows=9):
    draw, positions = random(device), torch.arange(2 * rows, device=device).view(2, -1)
    angles = rotation(positions, rotated, magnitude=1.2) if rotated else None

    def call(kernels, qkv, *gains):
        return kernels.normed_heads(qkv, *(NormWeights(gain, None, 0.1, True) for gain in gains), angles)

    assert_same_function(
        call, [draw(dtype, 2, rows, 3, group + 2, head_dim), *draw(gains or dtype, 2, head_dim)], dtype
    )


def check_adamw(device, offset=0, rows=3):
    """Against `torch.optim`, over steps of which one is skipped. The weights start `offset` elements into memory."""
    draw, sizes = random(device), (1, 7, 768, 2**13, rows * 3001)
    values = [draw(FP32, offset + size)[offset:] for size in sizes]
    first, second = ([torch.zeros_like(value) for value in values] for _ in range(2))
    steps, exact = [value.new_zeros(()) for value in values], [value.double() for value in values]
    optimizer = torch.optim.AdamW(exact, lr=0.1, betas=(0.9, 0.999), eps=1e-3, weight_decay=0.3)
    for skip in (False, True, False, False):
        grads = [draw(FP32, size) for size in sizes]
        flags = torch.tensor(4.0, device=device), torch.tensor(skip, device=device)
        CUDA.adamw(AdamState(values, first, second, steps), grads, AdamRates(0.1, 0.9, 0.999, 0.3, 1e-3), *flags)
        for value, grad in zip(exact, grads, strict=True):
            value.grad = None if skip else grad.double() / 4
        optimizer.step()
    assert_close(values, exact, FP32)
    for ours, name in ((steps, "step"), (first, "exp_avg"), (second, "exp_avg_sq")):
        assert_close(ours, [optimizer.state[value][name] for value in exact], FP32)


def check_cross_entropy(device, width, dtype, size=None, first_id=0, given_lse=False, cap=None, rows=5):
    """The labels include the first and last columns, an ignored one, and one that another rank would hold."""
    size = size or width
    logits = 4 * random(device)(dtype, rows, width)
    logits[:, size:], logits[-1, 1] = torch.nan, -torch.inf
    labels = first_id + torch.arange(rows, device=device) * 7919 % size
    labels[1:4] = torch.tensor([first_id + size - 1, IGNORE, first_id + size])
    labels[-1] = first_id + 2
    exact, grad = logits.double(), torch.tensor(37.0, device=device)
    own_rows = head(size, first_id, cap)
    own = REFERENCE.logsumexp(exact, own_rows)
    lse = own.float() + 0.25 if given_lse else None
    expected = REFERENCE.cross_entropy(exact, own_rows, labels, lse, grad)

    scored = CUDA.cross_entropy(logits, own_rows, labels, lse, None)
    assert_close([CUDA.logsumexp(logits, own_rows), scored], [own, expected], FP32)
    assert_close([CUDA.cross_entropy(logits, own_rows, labels, lse, grad)], [expected], FP32)
    assert_close([logits], [exact], dtype)
    assert not logits[:, size:].any()


def case(check, *arguments, **options):
    name = "-".join(map(str, [check.__name__[6:], *arguments, *(f"{key}={value}" for key, value in options.items())]))
    return name.replace("torch.", "").replace(" ", "+"), lambda device, **more: check(
        device, *arguments, **options | more
    )


CASES = dict(
    [
        case(check_add_norm, 768, BF16, rate=0.1, rows=10),
        case(check_add_norm, 768, BF16, parts="x gain shift"),
        case(check_add_norm, 768, BF16, parts="x branch", rate=0.1),
        case(check_add_norm, 100, FP32, parts="branch", rate=0.5),
        case(check_add_norm, 128, FP32, rate=0.1, rows=20),
        case(check_add_norm, 1000, FP16, residual=FP16, rate=0.1),
        case(check_add_norm, 2048, FP16, parts="x branch gain", rms=True),
        case(check_add_norm, 7168, BF16),
        case(check_add_norm, 8192, BF16, residual=BF16, parts="x branch gain", rms=True),
        case(check_add_norm, 16384, BF16, parts="x branch gain", rms=True),
        case(check_add_norm, 7, FP32),
        case(check_add_norm, 1031, BF16, rate=0.1),
        case(check_add_norm, 4098, FP32, parts="x gain", rms=True),
        case(check_block_norm, 768, BF16),
        case(check_block_norm, 1000, BF16, branched=False, rms=True),
        case(check_block_norm, 768, FP16, branched=False),
        case(check_activation, 3072, BF16, rows=13),
        case(check_activation, 1100, FP32),
        case(check_activation, 512, FP32, kind="gelu_tanh", rows=41),
        case(check_activation, 333, FP16, kind="gelu_tanh"),
        case(check_activation, 1376, FP32, kind="swiglu"),
        case(check_activation, 28672, BF16, kind="swiglu", biased=False, rows=3),
        case(check_activation, 640, BF16, kind="relu2"),
        case(check_rope, 64, BF16),
        case(check_rope, 128, FP32, group=4, first=130_000),
        case(check_rope, 64, BF16, rotated=16),
        case(check_rope, 80, FP32, group=2, rotated=20),
        case(check_activation, 640, BF16, kind="geglu"),
        case(check_rope, 6, FP16, group=2),
        case(check_heads, 64, BF16, rows=21),
        case(check_heads, 128, BF16, group=4, positions="rope"),
        case(check_heads, 12, FP32, group=2, positions="rope"),
        case(check_heads, 5, FP32, group=3),
        case(check_normed_heads, 128, BF16, group=4, rotated=128),
        case(check_normed_heads, 256, FP32, group=2, rotated=64),
        case(check_normed_heads, 32, BF16, gains=FP32),
        case(check_adamw),
        case(check_adamw, offset=1),
        case(check_cross_entropy, 50304, BF16, size=50257),
        case(check_cross_entropy, 151936, FP16, size=151930),
        case(check_cross_entropy, 50304, BF16, size=50257, cap=15.0),
        case(check_cross_entropy, 320, FP32, size=300, cap=3.0),
        case(check_cross_entropy, 256, FP32),
        case(check_cross_entropy, 4160, FP16, size=4001, first_id=4001, given_lse=True),
        case(check_cross_entropy, 1031, FP32, size=3),
    ]
)
