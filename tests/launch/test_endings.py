"""Whatever ends a run, its last good step is saved, and the run goes on from there as if nothing had happened."""

import errno
import io
import json
import os
import signal
import sys
import textwrap

import numpy as np
import pytest
import torch.distributed as dist

from tests.support.commands import losses, read_metrics, write_recipe
from tests.support.forked import forked
from turnout import RunError, UserError, train
from turnout.base.errors import Interrupted
from turnout.launch import watch
from turnout.testing import run_ranks

PLUGIN = """
import os, signal, sys, time, torch, turnout
from turnout.api import Logger, LoggerBuilder
from turnout_plugins.blocks.standard import Standard
from turnout_plugins.optimizers.adamw import AdamW

clock = {{"step": 1}}

def act(place, step):
    if (place, step, os.environ.get("RANK", "0")) == {when!r}:
{statement}

def in_block(*_):
    act("forward", clock["step"]) if torch.is_grad_enabled() else act("evaluation", clock["step"] - 1)

class Block(Standard):
    def build(self, *arguments):
        block = super().build(*arguments)
        block.register_forward_hook(in_block)
        return block

class Update(AdamW):
    def build(self, *arguments):
        optimizer = super().build(*arguments)
        def step(*arguments, update=optimizer.step):
            update(*arguments)
            act("update", clock["step"])
            clock["step"] += 1
        optimizer.step = step
        return optimizer

class Log(Logger):
    def log(self, metrics): act("logger", metrics["step"])
    def close(self): act("close", 0)

class Logs(LoggerBuilder):
    def build(self, run): return Log()

@turnout.hookimpl
def turnout_block(): yield turnout.Component("acting", "", Block)
@turnout.hookimpl
def turnout_optimizer(): yield turnout.Component("acting", "", Update)
@turnout.hookimpl
def turnout_logger(): yield turnout.Component("acting", "", Logs)
"""


def acting(recipe, statement="pass", place="", step=0, rank=0):
    """The overrides for plugins that run a statement in one place, at one step of a new run, on one rank."""
    source = PLUGIN.format(when=(place, step, str(rank)), statement=textwrap.indent(statement, " " * 8))
    (file := recipe.with_name("acting.py")).write_text(source)
    return f"plugins={file}", "block=acting", "optimizer=acting", "logger=acting"


def saved_steps(recipe):
    return sorted(int(path.name.removeprefix("step-")) for path in recipe.parent.glob("run/checkpoints/step-*"))


def assert_resumes_on_the_curve(recipe, saved, *settings, rel=0):
    assert saved_steps(recipe)[-1] == saved
    resumed = read_metrics(train(recipe, *acting(recipe), *settings, quiet=True).run_dir)
    whole = train(recipe, *acting(recipe), *settings, f"run_dir={recipe.parent / 'whole'}", quiet=True).run_dir
    assert resumed == [pytest.approx(line, rel=rel, abs=0) for line in read_metrics(whole)]


def run_forked(recipe, *arguments):
    with forked("train", recipe, *arguments, log=(log := recipe.with_name("log"))) as process:
        process.join(120)
    return process.exitcode, log.read_text()


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_hangup_or_a_schedulers_warning_saves_and_stops(recipe, number):
    previous = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(Interrupted) as caught:
        train(recipe, *acting(recipe, f"os.kill(os.getpid(), {int(number)})", "logger", 3))
    assert (caught.value.signal_number, signal.signal(number, previous)) == (number, signal.SIG_DFL)
    assert_resumes_on_the_curve(recipe, 4)


def test_a_run_under_nohup_outlives_a_hangup(recipe):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(recipe, *acting(recipe, "os.kill(os.getpid(), signal.SIGHUP)", "logger", 3)).finished
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        ("raise ValueError('the cause')", ValueError, "the cause"),
        ("sys.exit(3)", SystemExit, "3"),
        ("torch.empty(2**60, dtype=torch.uint8)", RunError, "Out of memory.*train.micro_batch"),
    ],
)
def test_a_step_that_fails_leaves_the_one_before_it_saved(recipe, capsys, statement, kind, words):
    with pytest.raises(kind, match=words):
        train(recipe, *acting(recipe, statement, "forward", 5))
    assert "Stopped and saved at step 4" in capsys.readouterr().out
    assert_resumes_on_the_curve(recipe, 4)


def test_weights_that_an_update_left_half_done_are_not_saved(recipe):
    with pytest.raises(ValueError, match="half done"):
        train(recipe, "checkpoint.every=3", *acting(recipe, "raise ValueError", "update", 6))
    assert_resumes_on_the_curve(recipe, 3)


@pytest.mark.parametrize(("rank", "mesh"), [(0, "mesh.dp_shard=2"), (1, "mesh.pp=2")])
def test_all_ranks_save_when_one_fails_and_the_others_are_in_a_collective(recipe, rank, mesh):
    failing = acting(recipe, "raise ValueError('the cause')", "forward", 5, rank)
    status, output = run_forked(recipe, *failing, mesh, "--nproc=2")
    assert (status, output.count("Error: Rank"), f"Error: Rank {rank} failed" in output) == (1, 1, True), output
    assert len(losses(recipe.parent / "run")) == 4
    assert_resumes_on_the_curve(recipe, 4, rel=1e-4)


def test_bad_data_that_one_rank_meets_leaves_the_step_before_it_saved(tmp_path):
    ids = np.arange(8000, dtype="<u2") % 251
    ids[(19 * 12 + 1) * 16 + 5] = 60_000
    ids.tofile(tmp_path / "tokens.bin")
    os.truncate(tmp_path / "tokens.bin", 2**29)  # Sparse, and too large to be scanned at the start.
    recipe = write_recipe(tmp_path, model={"vocab_size": 256}, data={"train": "tokens.bin", "shuffle": False})
    status, output = run_forked(recipe, "train.steps=30", "--nproc=2")
    assert (status != 0, "tokens.bin" in output, "Traceback" in output) == (True, True, False), output
    assert (saved_steps(recipe), len(losses(tmp_path / "run"))) == ([19], 19)


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_stalled_rank_is_named_and_ends_the_run_with_its_last_step_saved(recipe, nproc):
    stall = acting(recipe, "time.sleep(1000)", "forward", 3, nproc - 1)
    status, output = run_forked(recipe, *stall, "train.timeout_seconds=4", f"--nproc={nproc}")
    assert (status, "has stalled" in output, f"Rank {nproc - 1} is in act" in output) == (1, True, True), output
    assert_resumes_on_the_curve(recipe, 2, rel=1e-4)


def lose_rank_1(recipe, overrides):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2")
    watch.ANSWER_SECONDS = 1
    watch.end_process = lambda error: (recipe.with_name("error").write_text(f"{error} {error.__notes__}"), os._exit(1))
    train(recipe, *overrides, "train.timeout_seconds=3", quiet=True)


def test_a_rank_that_cannot_run_at_all_is_named_and_the_others_end(recipe):
    with pytest.raises(RunError, match="rank 0 ended with status 1"):
        run_ranks(2, lose_rank_1, recipe, acting(recipe, "os.kill(os.getpid(), signal.SIGSTOP)", "forward", 2, rank=1))
    assert "rank 1 does not answer" in recipe.with_name("error").read_text()


@pytest.mark.parametrize(("place", "step", "saved"), [("forward", 5, 4), ("logger", 5, 5)])
def test_a_stop_ends_a_run_that_is_stuck(recipe, monkeypatch, place, step, saved):
    monkeypatch.setattr(watch, "STOP_SECONDS", 0.1)
    with pytest.raises(Interrupted):
        train(recipe, *acting(recipe, "os.kill(os.getpid(), signal.SIGTERM); time.sleep(1000)", place, step))
    assert_resumes_on_the_curve(recipe, saved)


EVALUATED = "data.val_fraction=0.2", "eval.every=4", "checkpoint.every=4", "train.micro_batch=12"


@pytest.mark.parametrize("step", [4, 8])
def test_a_stop_cuts_an_evaluation_short_and_the_next_launch_makes_up_for_it(recipe, step):
    with pytest.raises(Interrupted):
        train(recipe, *EVALUATED, *acting(recipe, "os.kill(os.getpid(), signal.SIGTERM)", "evaluation", step))
    last = read_metrics(recipe.parent / "run")[-1]
    assert (last["step"], "val_loss" in last) == (step, False)
    assert_resumes_on_the_curve(recipe, step, *EVALUATED)


def test_a_kill_during_an_evaluation_finds_its_step_saved(recipe):
    kill = f"while not os.path.exists({str(recipe.parent / 'run/.saved')!r}): time.sleep(0.01)\nos.kill(os.getpid(), 9)"
    assert run_forked(recipe, *EVALUATED, *acting(recipe, kill, "evaluation", 4))[0] == -9
    assert_resumes_on_the_curve(recipe, 4, *EVALUATED, rel=1e-5)


@pytest.mark.parametrize(("place", "step"), [("logger", 3), ("close", 0)])
def test_a_logger_that_exits_is_dropped(recipe, capsys, place, step):
    assert train(recipe, *acting(recipe, "sys.exit(1)", place, step)).finished
    assert capsys.readouterr().out.count("goes on without the logger acting") == 1


UNREAD_PIPE = """
clock["pipe"] = _, end = os.pipe()
os.set_blocking(end, False)
os.write(end, bytes(2**20))
os.set_blocking(end, True)
os.dup2(end, 1)
"""


@pytest.mark.parametrize(
    "statement", ["os.dup2(os.open(os.devnull, os.O_RDONLY), 1)", "sys.stdout.close()", UNREAD_PIPE]
)
def test_a_run_finishes_without_its_standard_output(recipe, statement):
    status, output = run_forked(recipe, *acting(recipe, statement, "logger", 3))
    assert (status, saved_steps(recipe)) == (0, [8]), output


def test_a_terminal_that_has_only_ascii_gets_escapes(recipe, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    train(recipe, f"run_dir={recipe.parent / 'été'}")
    assert sys.stdout.buffer.getvalue().rstrip().endswith(rb"\xe9t\xe9")


def test_metrics_that_cannot_be_written_for_a_while_are_written_later(recipe):
    limits = "import resource; limit = lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))"
    statement = f"{limits}\nlimit(os.path.getsize({str(recipe.parent / 'run/metrics.jsonl')!r}) + 20)\n"
    statement += "Log.log = lambda self, metrics: metrics['step'] == 6 and limit(-1)"
    status, output = run_forked(recipe, "--quiet", *acting(recipe, statement, "logger", 3))
    assert status == 0, output
    assert [line["step"] for line in read_metrics(recipe.parent / "run")] == list(range(1, 9))


def test_a_full_disk_at_the_start_is_a_plain_error_and_leaves_the_run_as_it_was(recipe, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = train(recipe, "train.stop_at=2").run_dir
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(UserError, match=r"run_dir: cannot write to .*No space left"):
            train(recipe)
    assert json.loads((run / "summary.json").read_text())["step"] == 2
    assert len(losses(train(recipe).run_dir)) == 8
