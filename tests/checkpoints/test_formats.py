"""What an earlier version stored keeps opening, and its run goes on as it would have."""

import shutil
from pathlib import Path

import pytest

from tests.support.commands import read_metrics
from turnout import train
from turnout.checkpoints.format import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_checkpoint_of_each_format_resumes_to_the_result_that_its_own_version_gave(tmp_path, version):
    shutil.copytree(FIXTURES / f"run-v{version}", tmp_path, dirs_exist_ok=True)
    summary = train(tmp_path / "tiny.yaml")
    lines = read_metrics(summary.run_dir)
    assert not list(summary.run_dir.glob("unsaved-*"))
    assert [line["loss"] for line in lines[2:]] == pytest.approx([4.251998, 3.849084, 3.655451], rel=1e-4)
    assert [line["loss_scale"] for line in lines[2:]] == [2**16, 2**17, 2**17]
    assert summary.val_loss == pytest.approx(3.570324, rel=1e-4)
