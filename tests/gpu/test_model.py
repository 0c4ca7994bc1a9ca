"""Whole models on a GPU, against the standard block in float64 on the CPU."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from tests.mesh.harness import Case, assert_same_as_one_process, observe
from tests.support.attention import document_starts
from tests.support.cuda_cases import BF16, FP16, FP32
from tests.support.models import FLOAT64, LLAMA, local_model, random_batch, relative_error, small_shape
from turnout.api import Mixin, Objective, Precision
from turnout_plugins.blocks.optimized import Optimized
from turnout_plugins.losses.fused import FusedCrossEntropy

SIZES = {"d_model": 256, "seq_len": 128, "vocab_size": 1001, "dropout": 0.1}
SHAPES = {"gpt2": small_shape(**SIZES), "llama": small_shape(**SIZES, **LLAMA, n_kv_heads=2)}
POLICIES = {
    "fp32": (Precision(), 2e-5),
    "bf16 full": (Precision(BF16), 3e-2),
    "bf16 default": (Precision(BF16, BF16, FP32, BF16, FP32), 3e-2),
    "bf16 pure": (Precision(*[BF16] * 5), 3e-2),
    "fp16 default": (Precision(FP16, FP16, FP32, FP16, FP32), 5e-3),
}


def assert_matches_float64(gpu, shape, policy, kernels="native", documents=False, compiled=False):
    (precision, tolerance), batch = POLICIES[policy], random_batch(shape, 4)
    if documents:
        batch = replace(batch, starts=document_starts(4, shape.seq_len))
    model = local_model(shape, Optimized(kernels=kernels), FusedCrossEntropy(kernels=kernels), precision, gpu)
    for block in model.model.blocks.values() if compiled else ():
        block.compile(fullgraph=True)

    def step(model, device):
        # A small divisor does for fp16 what loss scaling would.
        objective = Objective(Mixin(precision.compute), torch.tensor(4.0, device=device))
        return model.forward_backward(batch.map(lambda tensor: tensor.to(device)).split(2), objective)

    (loss, grads), (wanted, exact) = step(model, gpu), step(local_model(shape, precision=FLOAT64), "cpu")
    assert relative_error(loss, wanted) < tolerance / 10
    for weight, grad, expected in zip(model.weights, grads, exact, strict=True):
        assert relative_error(grad, expected) < tolerance, weight.name


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("family", SHAPES)
def test_gradients_match_float64(gpu, family, kernels, policy):
    assert_matches_float64(gpu, SHAPES[family], policy, kernels)


@pytest.mark.parametrize("policy", ["fp32", "bf16 default"])
def test_gradients_with_document_masks_match_float64(gpu, policy):
    assert_matches_float64(gpu, SHAPES["llama"], policy, documents=True)


@pytest.mark.parametrize(("family", "kernels"), [("gpt2", "native"), ("llama", "reference")])
def test_compiled_gradients_match_float64(gpu, family, kernels):
    assert_matches_float64(gpu, SHAPES[family], "bf16 default", kernels, documents=family == "llama", compiled=True)


@pytest.mark.parametrize(("policy", "tolerance"), [("fp32", 1e-5), ("bf16 default", 2e-2)])
def test_fsdp_on_one_nccl_rank_matches_the_local_model(gpu, tmp_path, policy, tolerance):
    native = {"block": Optimized(kernels="native"), "loss": FusedCrossEntropy(kernels="native")}
    case = Case(device=gpu, precision=POLICIES[policy][0], mesh={"reshard": True}, **native)
    dist.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert_same_as_one_process(case, [observe(case)], tolerance)
    finally:
        dist.destroy_process_group()
