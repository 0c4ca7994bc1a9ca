import pytest
import torch

from tests.support.attention import assert_matches_dense, attention_inputs, document_starts, masks
from turnout.api import Mask, Precision
from turnout.base.hardware import find_device
from turnout.registry.kernels import resolve
from turnout_plugins.blocks.standard import Standard

INPUTS = {
    "bf16": ({"dtype": torch.bfloat16, "head_dim": 64, "kv_heads": 4}, 2e-2),
    "bf16, grouped": ({"dtype": torch.bfloat16, "head_dim": 128}, 2e-2),
    "fp16, odd head size": ({"dtype": torch.float16, "head_dim": 20}, 3e-3),
    "fp32, grouped": ({"dtype": torch.float32, "head_dim": 32}, 2e-5),
}


@pytest.fixture(params=["torch", "xformers"])
def backend(gpu, request):
    if request.param == "xformers":
        pytest.importorskip("xformers.ops.fmha", reason="needs the xformers extra")
    return resolve("block", Standard(attention=request.param), find_device(gpu), Precision()).attention_backend()


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("name", masks(1, 4))
def test_every_kind_of_mask_matches_dense_attention(gpu, backend, name, kind):
    (mask, queries, keys), (options, tolerance) = masks(3, 256, gpu)[name], INPUTS[kind]
    assert_matches_dense(backend, attention_inputs(3, queries, keys, device=gpu, **options), mask, tolerance)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("documents", [False, True])
def test_nothing_of_queries_times_keys_is_allocated(gpu, backend, kind, documents):
    length = 2**15
    *qkv, grad = attention_inputs(1, length, length, device=gpu, **INPUTS[kind][0])
    mask = Mask(0, document_starts(1, length, device=gpu) if documents else None)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    backend.attend(*(x.requires_grad_() for x in qkv), mask).backward(grad)
    assert torch.cuda.max_memory_allocated() - before < length * length
