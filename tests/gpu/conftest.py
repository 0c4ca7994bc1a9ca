import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU: run `make gpu-check` on a machine that has one")
    yield "cuda"
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
