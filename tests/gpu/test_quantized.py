import pytest
import torch

from tests.support.commands import losses, read_metrics
from turnout import train
from turnout.base.hardware import find_device

LLAMA = "model={norm: rmsnorm, mlp: swiglu, positions: rope, bias: false}"


@pytest.mark.parametrize("settings", ["model.bias=true", LLAMA, "train.cuda_graph=true", "block=standard"])
@pytest.mark.parametrize("matmul", ["int8", "fp8"])
def test_8_bit_matmuls_on_a_gpu_give_the_curve_of_their_emulation(gpu, recipe, tmp_path, matmul, settings):
    if matmul not in find_device(gpu).matmuls:
        pytest.skip("this GPU lacks the format")
    shared = "device=cuda", "model.d_model=64", f"precision={{dtype: bf16, matmul: {matmul}}}", settings
    run = train(recipe, *shared, quiet=True).run_dir
    plain = "block.kernels=reference", "train={compile: false, cuda_graph: false}"
    emulated = train(recipe, *shared, *plain, f"run_dir={tmp_path / 'emulated'}", quiet=True).run_dir
    torch.testing.assert_close(losses(run), losses(emulated), rtol=2e-2, atol=0)
    assert not any(line["skipped"] for line in read_metrics(run))
