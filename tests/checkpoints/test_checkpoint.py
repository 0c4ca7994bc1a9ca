import json
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from tests.support.commands import TURNOUT, losses, read_metrics, write_recipe
from turnout import RunError, UserError, train
from turnout.api import Weight
from turnout.checkpoints.finding import newest_whole
from turnout.checkpoints.shards import Index, ShardReader, write_shards

SHARD = "rank-00000.safetensors"


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a recipe and its finished run, which has checkpoints at steps 4 and 8."""
    folder = tmp_path_factory.mktemp("saved")
    train(write_recipe(folder, checkpoint={"every": 4}))
    return folder


@pytest.mark.parametrize("file", [SHARD, "state.json", "index.json", "manifest.json", "tokenizer/tokenizer.json"])
@pytest.mark.parametrize("damage", [truncate, flip_a_bit, Path.unlink])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(saved, tmp_path, capsys, damage, file):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    damage(tmp_path / "run/checkpoints/step-000008" / file)
    assert read_metrics(train(tmp_path / "small.yaml").run_dir) == read_metrics(saved / "run")
    output = capsys.readouterr().out
    assert "Warning: step-000008 is damaged" in output
    assert "Resuming from step-000004" in output
    assert names(tmp_path / "run") == ["damaged-1-step-000008", "step-000004", "step-000008"]


@pytest.mark.parametrize(
    ("damage", "message"), [(lambda path: truncate(path / SHARD), "No whole checkpoint"), (shutil.rmtree, "are gone")]
)
def test_with_no_checkpoint_left_a_run_never_starts_afresh(saved, tmp_path, damage, message):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    for checkpoint in list((tmp_path / "run/checkpoints").iterdir()):
        damage(checkpoint)
    with pytest.raises(UserError, match=message):
        train(tmp_path / "small.yaml")
    assert read_metrics(tmp_path / "run") == read_metrics(saved / "run")


def test_a_later_format_is_refused_and_not_taken_for_damage(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    (tmp_path / "run/checkpoints/step-000008/manifest.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="Upgrade Turnout"):
        train(tmp_path / "small.yaml")


JSON = st.recursive(
    st.none()
    | st.integers(-1, 2)
    | st.sampled_from(["state.json", "../step-000004/state.json", "/dev/zero", "\0", ""]),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["format", "files", "state.json", "/dev/zero"]), inner)
    ),
)


@given(
    manifest=st.binary(max_size=20)
    | st.fixed_dictionaries({"format": JSON, "files": JSON}).map(json.dumps).map(str.encode)
)
def test_any_manifest_gives_only_a_clear_error(saved, tmp_path_factory, manifest):
    copy = shutil.copytree(saved / "run/checkpoints/step-000008", tmp_path_factory.mktemp("fuzz") / "step-000008")
    (copy / "manifest.json").write_bytes(manifest)
    with pytest.raises(UserError, match=r"is damaged|Upgrade Turnout"):
        newest_whole([copy])


def test_only_the_newest_are_kept(recipe):
    assert names(train(recipe, "checkpoint.every=3", "checkpoint.keep=2").run_dir) == ["step-000006", "step-000008"]


def test_a_full_disk_fails_the_run_and_leaves_the_earlier_checkpoint(recipe):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    run = train(recipe, "checkpoint.keep=1", "train.stop_at=2").run_dir
    command = [*TURNOUT, "train", recipe, "checkpoint.keep=1", "checkpoint.every=4"]
    result = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (result.returncode, "Could not save" in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    assert names(run) == ["step-000002"]
    assert losses(train(recipe).run_dir) == losses(train(recipe, f"run_dir={recipe.parent / 'whole'}").run_dir)


NAN_BLOCK = """
import turnout
from turnout_plugins.blocks.standard import Standard

class Broken(Standard):
    def build(self, shape, layer, attention):
        block = super().build(shape, layer, attention)
        block.register_forward_hook(lambda module, inputs, output: output * float("nan"))
        return block

@turnout.hookimpl
def turnout_block():
    yield turnout.Component("broken", "Always NaN", Broken)
"""


@pytest.mark.parametrize(("dtype", "steps"), [("fp16", 1000), ("bf16", 1000), ("bf16", 6)])
def test_a_model_that_always_gives_nan_fails_and_the_last_good_checkpoint_stays(recipe, dtype, steps):
    (plugin := recipe.with_name("broken.py")).write_text(NAN_BLOCK)
    settings = [f"precision.dtype={dtype}", f"train.steps={steps}", "checkpoint={every: 2, keep: 1}"]
    run = train(recipe, *settings, "train.stop_at=2").run_dir
    with pytest.raises(RunError, match="not finite"):
        train(recipe, *settings, f"plugins={plugin}", "block=broken")
    assert names(run) == ["step-000002"]
    assert len(losses(run)) < 50


def test_shard_files_load_into_other_shards_and_through_pytorchs_own_loader(tmp_path):
    whole = torch.arange(35.0).view(5, 7)
    for rank, (start, stop) in enumerate([(0, 2), (2, 5)]):
        write_shards(tmp_path / f"{rank}.safetensors", [Weight("w", (5, 7), whole[start:stop].clone(), (start, 0))])
    ShardReader(tmp_path, Index.from_headers(tmp_path, ["0.safetensors", "1.safetensors"])).fill(
        [shard := Weight("w", (5, 7), torch.empty(3, 2), (1, 4))]
    )
    assert torch.equal(shard.values, whole[1:4, 4:6])
    dcp.load(
        state := {"w": torch.empty(5, 7)}, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)), no_dist=True
    )
    assert torch.equal(state["w"], whole)
    with pytest.raises(UserError, match="each element of w"):
        ShardReader(tmp_path, Index.from_headers(tmp_path, ["1.safetensors"])).fill([shard])
