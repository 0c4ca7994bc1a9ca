"""The CUDA kernels of 8-bit matmuls against the reference. A GPU and the host run the same checks."""

import torch

from tests.support.cuda_cases import BF16, FP16, FP32, assert_close, case, random
from tests.support.kernels import REFERENCE
from tests.support.models import relative_error
from turnout.api import GATED, Quantized
from turnout_plugins.kernels import activation, quantized

E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8


def target(like, dtype, parts=None, scale=2.0**-6):
    """Where to quantize a tensor. `parts` names the optional fields that are given."""
    rows, width = like.shape[:-1].numel(), like.shape[-1]
    parts = (parts or ("values" if dtype == INT8 else "values transposed peak")).split()
    fields = {
        "values": like.new_ones((rows, width), dtype=torch.int8).view(dtype),
        "transposed": like.new_ones((width, rows), dtype=torch.int8).view(dtype),
        "scale": scale
        * (1 + torch.arange(rows, device=like.device) % 5 if dtype == INT8 else like.new_ones(())).float(),
        "peak": like.new_full((), 1e-9, dtype=FP32),
        "factors": random(like.device, seed=2)(FP32, width).exp(),
    }
    return Quantized(**{name: field if name in (*parts, "scale") else None for name, field in fields.items()})


def assert_quantizes(run, wide, into, own_scales=None, slack=0.0):
    """`run(into)` fills a target as the reference does from `wide`, but for a share `slack` of the values."""
    expected = Quantized(*[None if field is None else field.clone() for field in into])
    REFERENCE.quantize(wide.flatten(0, -2), expected, into.dtype == INT8 if own_scales is None else own_scales)
    results = run(list(into))
    for actual, wanted in zip(into[:2], expected[:2], strict=True):
        if actual is not None:
            assert (actual.float() != wanted.float()).sum() <= slack * actual.numel()
    torch.testing.assert_close(into[2:], expected[2:], rtol=1e-2 if slack else 0, atol=0)
    return results


FUSED = 2e-3
"""The slack of a fused kernel. A compiler may contract its arithmetic otherwise, which flips an occasional rounding."""


def check_quantize(device, width, dtype, to, parts=None, own_scales=False, rows=136):
    """The values reach from below the format's subnormal numbers to beyond its range."""
    draw = random(device)
    x = (draw(FP32, rows, width) * (2 * draw(FP32, rows, width) - 2).exp()).clamp(-6e4, 6e4).to(dtype)
    x[1:2] = 0
    assert_quantizes(lambda into: quantized.quantize(x, into, own_scales), x, target(x, to, parts), own_scales)


def check_not_finite(device, to, rows=8):
    """It shows in the peak, which later tensors cannot lower, or in the row's scale."""
    for value in (-torch.inf, -torch.nan, torch.nan):
        x = random(device)(BF16, rows, 264)
        x[3, 77], into = value, target(x, to)
        quantized.quantize(x, list(into), to == INT8)
        if to == INT8:
            assert into.scale.isfinite().tolist() == [row != 3 for row in range(rows)]
        else:
            quantized.quantize(torch.ones_like(x), list(into), False)
            assert not into.peak.isfinite()


def check_activate(device, width, dtype, to, kind, parts=None, rows=40):
    draw, number = random(device), activation.KINDS[kind]
    up, gate = draw(dtype, rows, width), draw(dtype, rows, width) if kind in GATED else None
    hidden, into = activation.activate(up, gate, None, number), target(up, to, parts)
    assert_quantizes(lambda into: quantized.activate_quantized(up, gate, number, into), hidden, into, slack=FUSED)


def check_activate_backward(device, width, dtype, to, kind, wide=False, rows=136):
    draw, number, gated = random(device), activation.KINDS[kind], kind in GATED
    grad, up, gate = draw(dtype, rows, width), draw(dtype, rows, width), draw(dtype, rows, width) if gated else None
    expected = [torch.empty_like(up), torch.empty_like(up) if gated else None]
    activation.activate_backward(grad, up, gate, None, number, None, *expected, None)
    actual = [torch.empty_like(x) if wide and x is not None else None for x in expected]

    def run(into_up, into_gate):
        quantized.activate_backward_quantized(grad, up, gate, number, *actual, into_up, into_gate)

    def with_gate(into_up):
        assert_quantizes(lambda into: run(into_up, into), expected[1], target(up, to, scale=2.0**-9), slack=FUSED)

    assert_quantizes(with_gate if gated else lambda into: run(into, []), expected[0], target(up, to), slack=FUSED)
    if wide:
        assert_close(actual, expected, dtype)


def check_matmul(device, depth, columns, to, dtype, biased=False, add=False, right_scaled=True, rows=32):
    draw = random(device)
    left, right = (
        (30 * draw(FP32, count, depth)).clamp(-127, 127).to(kind)
        for count, kind in ((rows, to), (columns, INT8 if to == INT8 else E4M3))
    )
    # Two fp8 scales are neighbours in memory, so that one does not start on a word.
    scales = [draw(FP32, n).exp() / 64 for n in (rows, columns)] if to == INT8 else list(draw(FP32, 2).exp() / 64)
    scales[1], bias = scales[1] if right_scaled else None, draw(dtype, columns) if biased else None
    factors = [1 if scale is None else scale.double().view(-1, 1) for scale in scales]
    out = draw(dtype, rows, columns)
    expected = (left.double() * factors[0]) @ (right.double() * factors[1]).T
    expected += bias if biased else out if add else 0
    quantized.scaled_matmul(left, scales[0], right, scales[1], bias, out, add)
    assert relative_error(out, expected) < (6e-3 if dtype == BF16 else 2e-3) if depth else not out.any()


QUANTIZED_CASES = dict(
    [
        case(check_quantize, 264, BF16, E4M3),
        case(check_quantize, 136, FP32, E5M2, parts="transposed peak", rows=1160),
        case(check_quantize, 133, FP16, E4M3, rows=131),
        case(check_quantize, 264, BF16, E4M3, rows=0),
        case(check_quantize, 264, FP32, INT8, parts="values transposed"),
        case(check_quantize, 2200, BF16, INT8, parts="values factors", own_scales=True, rows=3),
        case(check_quantize, 37, FP32, INT8, parts="values transposed", own_scales=True, rows=3),
        case(check_not_finite, E4M3),
        case(check_not_finite, INT8),
        case(check_activate, 264, BF16, E4M3, "swiglu"),
        case(check_activate, 45, FP32, E4M3, "gelu", parts="values peak"),
        case(check_activate, 2200, BF16, INT8, "swiglu", rows=3),
        case(check_activate_backward, 264, BF16, E5M2, "swiglu"),
        case(check_activate_backward, 264, BF16, E5M2, "gelu", wide=True),
        case(check_activate_backward, 45, FP32, E5M2, "geglu", wide=True, rows=13),
        case(check_matmul, 256, 48, E4M3, BF16, biased=True),
        case(check_matmul, 256, 48, E5M2, FP32),
        case(check_matmul, 256, 48, E5M2, BF16, add=True),
        case(check_matmul, 37, 45, E4M3, FP32, biased=True, rows=1),
        case(check_matmul, 0, 48, E5M2, FP32),
        case(check_matmul, 256, 48, INT8, BF16, biased=True),
        case(check_matmul, 37, 45, INT8, FP32, add=True, right_scaled=False, rows=1),
    ]
)
