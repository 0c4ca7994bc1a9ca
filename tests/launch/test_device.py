"""`device: auto` never falls back to the CPU in silence."""

import warnings

import pytest
import torch

from turnout import UserError
from turnout.base import hardware


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(hardware, "_DEVICES", tmp_path)


def test_a_driver_that_is_too_old_is_reported(monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    assert hardware.find_device().type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.raises(UserError, match=r"(?s)too old.*device=cpu"):
        hardware.find_device()


def test_a_gpu_that_pytorch_does_not_see_is_reported_unless_it_is_hidden_on_purpose(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    with pytest.raises(UserError, match="cannot use"):
        hardware.find_device()
    assert hardware.find_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.find_device().type == "cpu"
