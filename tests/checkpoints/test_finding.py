"""A rank verifies, opens and reads only its share of a checkpoint."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from turnout import UserError, train
from turnout.api import Weight, World
from turnout.checkpoints import finding
from turnout.checkpoints import format as checkpoint_format
from turnout.checkpoints.shards import Index, ShardReader, write_shards
from turnout.testing import run_ranks

BLOCK = 2**14


def blocks_hashed(run):
    checkpoint_format.BLOCK_BYTES, hashed = BLOCK, []
    finding.digest = lambda path, *block: hashed.append((path.name, block[0])) or checkpoint_format.digest(path, *block)
    saved, damaged = finding.newest_of_run(run, World(1, dist.get_world_size(), dist.get_rank()))
    return saved.state.step, list(damaged.values()), [block for block in hashed if block[0].startswith("rank")]


def test_ranks_share_the_hashing_of_one_file_and_all_hear_of_damage(recipe, monkeypatch):
    monkeypatch.setattr(checkpoint_format, "BLOCK_BYTES", BLOCK)
    run = train(recipe, "checkpoint.every=4").run_dir
    file = run / "checkpoints/step-000008/rank-00000.safetensors"
    shares = [share for _, _, share in run_ranks(3, blocks_hashed, run)]
    assert [block for share in shares for _, block in share] == list(range(-(-file.stat().st_size // BLOCK)))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    with file.open("ab") as end:
        end.write(b"\0")
    found = [(step, reasons) for step, reasons, _ in run_ranks(3, blocks_hashed, run)]
    assert found == [(4, [f"{file.name} is truncated or altered"])] * 3


def test_a_rank_opens_only_the_files_that_hold_its_shards_and_each_once(tmp_path, monkeypatch):
    whole = {f"w{layer}": torch.rand(16, 3) for layer in range(20)}
    regions = {
        f"{rank}": write_shards(
            tmp_path / f"{rank}",
            [Weight(name, (16, 3), values[2 * rank : 2 * rank + 2], (2 * rank, 0)) for name, values in whole.items()],
        )
        for rank in range(8)
    }
    index, opened, real = Index.of(regions), Counter(), Path.open
    monkeypatch.setattr(Path, "open", lambda path, *mode: opened.update([path.name]) or real(path, *mode))
    shards = [Weight(name, (16, 3), torch.empty(3, 2), (5, 1)) for name in whole]
    ShardReader(tmp_path, index).fill(shards)
    assert (opened, len(index.layouts)) == ({"2": 1, "3": 1}, 1)
    assert all(torch.equal(shard.values, whole[shard.name][5:8, 1:]) for shard in shards)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.bool, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
def test_any_tensor_is_read_as_safetensors_reads_it(tmp_path, dtype, shape):
    shard = Weight("w", shape, (4 * torch.rand(shape)).to(dtype), (0,) * len(shape))
    index = Index.of({"file": write_shards(tmp_path / "file", [shard])})
    shard.values.zero_()
    ShardReader(tmp_path, index).fill([shard])
    assert torch.equal(shard.values.double(), load_file(tmp_path / "file")["w"].double())


def test_the_side_files_of_editors_and_file_managers_are_no_part_of_a_checkpoint(recipe):
    run = train(recipe, "train.stop_at=2").run_dir
    for path in list(run.rglob("*")):
        for name in (f"._{path.name}", f"{path.name}~", f"Copy of {path.name}", ".DS_Store", "Thumbs.db"):
            path.with_name(name).write_bytes(b"\0\5\26\7")
    shutil.copytree(folder := run / "checkpoints/step-000002", folder / ".ipynb_checkpoints")
    assert train(recipe).finished
    assert not list(run.glob("checkpoints/damaged-*"))


def test_a_file_that_shrinks_after_it_was_verified_is_an_error(recipe):
    saved, _ = finding.newest_of_run(train(recipe).run_dir)
    tensors = load_file(file := saved.path / "rank-00000.safetensors")
    shards = [Weight(name, value.shape, value.clone(), (0,) * value.ndim) for name, value in tensors.items()]
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(UserError, match="shorter than when it was verified"):
        saved.load(shards)
