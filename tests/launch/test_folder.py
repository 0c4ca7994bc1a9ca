"""Where a run may be written, and by whom."""

import errno
import fcntl
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.commands import losses, with_schedule
from turnout import UserError, evaluate, train
from turnout.base import locks
from turnout.launch import folder as run_folder


@pytest.mark.parametrize("name", ["summary.json", "metrics.jsonl", "notes.txt", "checkpoints/step-000002/model.pt"])
def test_a_folder_with_someone_elses_files_is_refused_and_left_as_it_is(recipe, name):
    (file := recipe.parent / "run" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    before = list(recipe.parent.rglob("*"))
    with pytest.raises(UserError, match=r"run_dir: .* holds other files"):
        train(recipe)
    assert (file.read_text(), list(recipe.parent.rglob("*"))) == ("mine", before)


def test_side_files_and_a_log_do_not_make_a_folder_someone_elses(recipe):
    (run := recipe.parent / "run").mkdir()
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "train.log", "slurm-1.out"):
        (run / name).write_text("")
    train(recipe, "train.stop_at=2")
    (run / "notes.txt").write_text("A run's own folder may gain anything.")
    assert train(recipe).finished


def test_code_and_recipes_are_never_taken_from_a_url(recipe, monkeypatch):
    monkeypatch.chdir(recipe.parent)
    with pytest.raises(UserError, match=r"plugins: s3://bucket/x\.py is a URL"):
        train(recipe, "plugins=s3://bucket/x.py")
    with pytest.raises(UserError, match="is a URL"):
        train(Path("s3://bucket/recipe.yaml"))
    assert sorted(path.name for path in recipe.parent.iterdir()) == ["corpus.txt", "small.yaml"]


@pytest.mark.skipif(sys.platform == "darwin", reason="APFS allows only UTF-8 in names")
def test_names_that_are_not_utf8_work_throughout(recipe):
    settings = "data.val_fraction=0.1", "schedule=constant"
    expected = train(recipe, *settings)
    (odd := recipe.parent / os.fsdecode(b"caf\xe9")).mkdir()
    for name in ("small.yaml", "corpus.txt"):
        shutil.copy(recipe.with_name(name), odd)
    settings += with_schedule(odd, "from turnout_plugins.schedules import Constant as Custom")
    train(odd / "small.yaml", *settings, "train.stop_at=3")
    assert losses(train(odd / "run/recipe.yaml", "train.stop_at=null").run_dir) == losses(expected.run_dir)
    assert evaluate(odd / "run", *settings[2:3]).val_loss == pytest.approx(expected.val_loss)
    assert train(recipe, f"model.init_from={odd / 'run'}", f"run_dir={odd / 'tuned'}").finished


@pytest.fixture
def no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)
    monkeypatch.setattr(run_folder, "_LOCK_SECONDS", 0.3)


def test_without_flock_a_live_run_keeps_its_folder_and_a_dead_one_does_not(recipe, no_flock):
    run = train(recipe, "train.stop_at=2").run_dir
    with run_folder.RunFolder(run).locked():
        marker = (run / ".lock-lease").read_bytes()
        with pytest.raises(UserError, match="in use by another process"):
            train(recipe)
    (run / ".lock-lease").write_bytes(marker)  # As a process that is killed leaves it.
    assert train(recipe, "checkpoint.keep=1").finished
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000008"]
