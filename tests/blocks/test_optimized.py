"""The optimized block and the fused loss give the model that the standard block and the plain loss give."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.models import FLOAT64, LLAMA, local_model, random_batch, relative_error, small_shape
from turnout import UserError
from turnout.api import Precision
from turnout.base.hardware import find_device
from turnout.registry.kernels import resolve
from turnout_plugins.blocks.optimized import Optimized
from turnout_plugins.blocks.standard import Standard
from turnout_plugins.losses.fused import FusedCrossEntropy

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
AWKWARD = {"d_model": 100, "seq_len": 37, "vocab_size": 257}
YARN = {"type": "yarn", "factor": 4, "original_length": 8}
SHAPES = {
    "gpt2": small_shape(),
    "awkward": small_shape(**AWKWARD),
    "dropout": small_shape(**AWKWARD, dropout=0.2, mlp="gelu_tanh"),
    "llama": small_shape(**LLAMA, n_kv_heads=2, d_model=72, d_mlp=101, seq_len=70, dropout=0.1),
    "mixed": small_shape(mlp="swiglu", positions="rope", n_kv_heads=1, seq_len=130),
    "modern": small_shape(**LLAMA, head_dim=12, qk_norm="head", qkv_bias=True, window=(5, None), rope_fraction=0.5),
    "long": small_shape(**LLAMA | {"mlp": "geglu"}, qk_norm="full", rope_layers=(False, True), rope_scaling=YARN),
    "no-bias": small_shape(bias=False, n_heads=1, seq_len=1),
}
POLICIES = {
    "full": Precision(compute=BF16),
    "default": Precision(BF16, BF16, FP32, BF16, FP32),
    "pure": Precision(*[BF16] * 5),
}


def build(shape, kernels=None, precision=None):
    """A model whose biases and gains are not at their start, where a misplaced one would not show."""
    plugins = (Optimized(kernels=kernels), FusedCrossEntropy(kernels=kernels)) if kernels else (None, None)
    local, generator = local_model(shape, *plugins, precision), torch.Generator().manual_seed(1)
    for weight in local.weights:
        weight.values.add_(torch.randn(weight.shape, generator=generator), alpha=0.05)
    local.refresh()
    return local.model


def observe(model, batch=None):
    """The final hidden states, the loss, and every gradient."""
    seen = {}
    with model.norm.register_forward_hook(lambda _, __, output: seen.update(output=output)):
        loss = model(batch or random_batch(model.shape), torch.tensor(1.0))
    loss.backward()
    return seen | {"loss": loss} | {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_agree(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("name", SHAPES)
def test_fp32_outputs_and_gradients_are_the_standard_blocks(name, kernels):
    assert_agree(observe(build(SHAPES[name], kernels)), observe(build(SHAPES[name])))


def test_document_masks_are_the_standard_blocks():
    shape = SHAPES["llama"]
    batch = random_batch(shape)
    batch = replace(batch, starts=batch.positions // torch.tensor([[9], [33], [99]]) * torch.tensor([[9], [33], [99]]))
    assert_agree(observe(build(shape, "native"), batch), observe(build(shape), batch))


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", ["dropout", "llama"])
def test_bf16_is_as_close_to_float64_as_the_standard_block(name, policy, kernels):
    shape, precision = SHAPES[name], POLICIES[policy]
    exact = observe(build(shape, precision=FLOAT64))
    ours, standard = observe(build(shape, kernels, precision)), observe(build(shape, precision=precision))
    # One number's rounding errors may cancel by luck, so the loss has a bound of its own.
    assert relative_error(ours["loss"], exact.pop("loss")) < 1e-3
    ratios = {key: relative_error(ours[key], exact[key]) / relative_error(standard[key], exact[key]) for key in exact}
    assert {key: ratio for key, ratio in ratios.items() if not ratio <= 1.5} == {}


@pytest.mark.parametrize("precision", [Precision(), POLICIES["default"]], ids=["fp32", "bf16"])
def test_reruns_are_bit_exact(precision):
    shape = small_shape(d_model=96, seq_len=200, dropout=0.1)
    first = observe(build(shape, "native", precision))
    for _ in range(3):
        assert_agree(observe(build(shape, "native", precision)), first, tolerance=0)


def test_recomputed_blocks_give_the_same_gradients():
    model = build(SHAPES["llama"], "native")
    for block in model.blocks.values():
        block.forward = lambda *inputs, forward=block.forward: checkpoint(forward, *inputs, use_reentrant=False)
    assert_agree(observe(model), observe(build(SHAPES["llama"], "native")), tolerance=0)


@pytest.mark.parametrize(("name", "precision"), [("dropout", POLICIES["default"]), ("llama", Precision())])
def test_all_layers_compile_to_one_whole_graph(name, precision):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model = build(SHAPES[name], "native", precision)
    for block in model.blocks.values():
        block.compile(backend=backend, fullgraph=True)
    tolerance = 0 if precision.compute == FP32 else 5e-3
    assert_agree(observe(model), observe(build(SHAPES[name], "native", precision)), tolerance)
    assert len(graphs) == 1


def test_the_parameters_are_the_standard_blocks():
    for shape in SHAPES.values():
        ours, standard = (local_model(shape, block).weights for block in (Optimized(), Standard()))
        assert [(w.name, w.shape) for w in ours] == [(w.name, w.shape) for w in standard]
        assert all(torch.equal(a.values, b.values) for a, b in zip(ours, standard, strict=True))


def test_attention_is_native_unless_the_recipe_names_another_or_the_kernels_are_off():
    def backend(**options):
        resolved = resolve("block", Optimized(**options), find_device("cpu"), Precision())
        return resolved.attention_backend().name

    assert [backend(), backend(attention="torch"), backend(kernels="reference")] == ["native", "torch", "torch"]


def test_fp16_takes_the_reference_path_and_says_so():
    device, precision = find_device("cpu"), Precision(FP16, FP16)
    assert "not float16" in resolve("block", Optimized(), device, precision).kernels_in_use()["add_norm"]
    with pytest.raises(UserError, match=r"block\.kernels: .*not float16"):
        resolve("block", Optimized(kernels="native"), device, precision)
    shape = SHAPES["dropout"]
    assert_agree(observe(build(shape, "auto", precision)), observe(build(shape)), tolerance=1e-2)
