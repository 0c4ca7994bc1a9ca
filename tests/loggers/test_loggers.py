"""Both loggers against their real libraries, through a run that loses steps and resumes."""

import json
import math
import shutil
import struct
import sys
from unittest.mock import Mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.commands import read_metrics, with_schedule, write_recipe
from tests.support.processes import steps_logged, wait_until
from turnout import UserError, check, train
from turnout.api import RunInfo
from turnout_plugins.loggers.tensorboard import TensorBoard

WANDB_BLOCK, WANDB_HEADER = 2**15, 7


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Steps 1 to 6, of which the last three are lost, and then steps 4 to 8 at another learning rate."""
    import wandb

    folder = tmp_path_factory.mktemp("logged")
    loggers = ["tensorboard", {"name": "wandb", "mode": "offline", "project": "trials", "tags": ["small"]}]
    recipe = write_recipe(folder, logger=loggers, data={"val_fraction": 0.05}, checkpoint={"every": 3})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{kind}_DIR", str(folder / "home"))
        train(recipe, "train.stop_at=6", quiet=True)
        shutil.rmtree(folder / "run/checkpoints/step-000006")
        train(recipe, "optimizer.lr=1e-2", quiet=True)
        wandb.teardown()
    return folder / "run"


def wandb_records(path):
    """A .wandb file is a LevelDB log: fragments with a 7-byte header, none of which crosses a block's end."""
    data, offset, pending = path.read_bytes(), WANDB_HEADER, b""
    while offset + WANDB_HEADER <= len(data):
        if (left := -offset % WANDB_BLOCK) < WANDB_HEADER:
            offset += left
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        offset += WANDB_HEADER + length
        pending += data[offset - length : offset]
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_tensorboard_shows_each_step_once_with_the_values_of_the_metrics_file(run):
    events, lines = EventAccumulator(str(run / "tensorboard")).Reload(), read_metrics(run)
    for name in ("loss", "grad_norm", "lr", "skipped", "loss_scale", "val_loss"):
        expected = [(line["step"], pytest.approx(float(line[name]))) for line in lines if name in line]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected
    assert b"lr: 0.01" in events.Tensors("recipe/text_summary")[-1].tensor_proto.string_val[0]


def test_wandb_gets_every_launch_as_one_run(run):
    steps, identities = {}, set()
    launches = [list(wandb_records(path)) for path in run.glob("wandb/offline-run-*/*.wandb")]
    rows = [
        [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
        for records in launches
    ]
    for launch in sorted(([row for row in launch if row] for launch in rows), key=lambda launch: launch[0]["step"]):
        steps |= {row["step"]: row["loss"] for row in launch}
    for record in (record for records in launches for record in records):
        assert not record.HasField("output_raw")
        if record.HasField("run"):
            identities.add((record.run.run_id, record.run.project, record.run.display_name, *record.run.tags))
    assert steps == {line["step"]: line["loss"] for line in read_metrics(run)}
    run_id = json.loads((run / "checkpoints/step-000008/state.json").read_text())["run_id"]
    assert identities == {(run_id, "trials", "run", "small")}


def test_a_shared_log_dir_keeps_runs_apart_and_a_lost_loss_is_nan(tmp_path):
    for run_id in ("a", "b"):
        logger = TensorBoard(log_dir=tmp_path).build(RunInfo(tmp_path / "run", run_id, {}, 1))
        logger.log({"step": 1, "loss": None})
        logger.close()
    for folder in ("run-a", "run-b"):
        (event,) = EventAccumulator(str(tmp_path / folder)).Reload().Scalars("loss")
        assert math.isnan(event.value)


def test_a_logger_that_cannot_write_does_not_end_the_run(recipe, capsys):
    summary = train(recipe, f"logger={{name: tensorboard, log_dir: {recipe.parent / 'corpus.txt'}}}")
    assert summary.finished and "goes on without the logger tensorboard" in capsys.readouterr().out


@pytest.mark.parametrize("library", ["tensorboard", "wandb"])
def test_a_missing_library_is_named_with_its_extra_before_anything_is_written(recipe, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    for command in (check, train):
        with pytest.raises(UserError, match=rf"pip install .*\[{library}\]"):
            command(recipe, f"logger={library}")
    assert not (recipe.parent / "run").exists()


def test_wandb_shows_a_failed_run_as_failed_and_never_holds_a_step_up(recipe, monkeypatch):
    import wandb

    rows, statuses = [], []

    def log(row):
        wait_until(lambda: steps_logged(recipe.parent / "run") == 4, seconds=20)
        rows.append(row["step"])

    remote = Mock(log=log, finish=lambda exit_code: statuses.append(exit_code))
    monkeypatch.setattr(wandb, "setup", Mock())
    monkeypatch.setattr(wandb, "init", lambda **_: remote)
    source = "from turnout_plugins.schedules import Constant\n"
    source += "class Custom(Constant):\n    def factor(self, step, steps): return 1 / (5 - step)"
    with pytest.raises(ZeroDivisionError):
        train(recipe, "logger=wandb", *with_schedule(recipe.parent, source))
    assert (rows, statuses) == ([1, 2, 3, 4], [1])
