import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"


def gpu_check(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_can_still_be_rehearsed(tmp_path):
    refused = gpu_check()
    assert refused.returncode == 2
    assert "sees no GPU" in refused.stderr
    assert gpu_check("--rehearse", "--only", "attention", "--out", tmp_path / "table.md").returncode == 0
    assert "| documents of 300 |" in (tmp_path / "table.md").read_text()
