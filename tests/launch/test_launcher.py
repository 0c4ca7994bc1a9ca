import os
import signal

import psutil
import pytest

from benchmarks.stress import survive
from tests.support.commands import losses, read_metrics, turnout, with_schedule
from tests.support.forked import forked
from tests.support.processes import is_alive, started, steps_logged, wait_until
from turnout import train

LONG = "train.steps=100000"


@pytest.mark.parametrize(("nproc", "number"), [(1, signal.SIGTERM), (2, signal.SIGINT)])
def test_a_signal_saves_and_exits(recipe, nproc, number):
    run = recipe.parent / "run"
    with started("train", recipe, LONG, "--nproc", nproc) as process:
        wait_until(lambda: steps_logged(run) > 2)
        family = [process, *process.children()]
        listening = {
            c.laddr.ip for member in family for c in member.net_connections() if c.status == psutil.CONN_LISTEN
        }
        assert listening <= {"127.0.0.1", "::1"}
        # To the whole group, as a terminal sends Ctrl-C.
        os.killpg(process.pid, number)
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, "Traceback" in output) == (128 + number, False), output
    step = steps_logged(run)
    assert f"Stopped and saved at step {step}" in output
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{step:06d}"]
    assert not any(map(is_alive, family))
    assert len(losses(train(recipe, LONG, f"train.stop_at={step + 1}").run_dir)) == step + 1


def test_a_second_process_cannot_take_a_run_folder_in_use(recipe):
    with forked("train", recipe, LONG, log=recipe.parent / "log") as first:
        wait_until(lambda: steps_logged(recipe.parent / "run"))
        os.kill(first.pid, signal.SIGSTOP)
        assert "in use by another process" in turnout("train", recipe, LONG, status=2).stderr


FAILS_ON_RANK_1 = """
import os
from turnout_plugins.schedules import Constant

class Custom(Constant):
    def factor(self, step, steps):
        open(f"pid-{os.getpid()}", "w").close()
        if step == 3 and os.environ["RANK"] == "1":
            raise ValueError("the cause")
        return 1.0
"""


def test_one_ranks_error_is_the_one_reported_and_no_process_is_left(recipe):
    faulty = with_schedule(recipe.parent, FAILS_ON_RANK_1)
    result = turnout("train", recipe, *faulty, "--nproc", 2, cwd=recipe.parent, status=1, fresh=True)
    assert "Rank 1 failed" in result.stderr
    assert result.stderr.rstrip().endswith("ValueError: the cause")
    pids = [int(path.name.removeprefix("pid-")) for path in recipe.parent.glob("pid-*")]
    assert [psutil.pid_exists(pid) for pid in pids] == [False, False]


KEEPS_A_GLOO_THREAD_IN_PYTHON = """
import atexit, os, time, torch.distributed as dist
from turnout_plugins.schedules import Constant

groups, never_closed = [], open(f"rank-{os.environ['RANK']}.txt", "w")

def linger(future):
    while True:
        time.sleep(0.001)

class Custom(Constant):
    def factor(self, step, steps):
        if not groups:
            groups.append(dist.new_group())
            if dist.get_rank() == 0:
                dist.barrier(groups[0], async_op=True).get_future().then(linger)
            dist.barrier()
            if dist.get_rank() == 1:
                dist.barrier(groups[0])
            atexit.register(never_closed.write, "cleaned up")
        return 1.0
"""


def test_a_finished_rank_exits_cleanly_while_a_gloo_thread_wants_the_interpreter(recipe):
    lingering = with_schedule(recipe.parent, KEEPS_A_GLOO_THREAD_IN_PYTHON)
    result = turnout("train", recipe, *lingering, "--nproc", 2, cwd=recipe.parent, fresh=True)
    assert result.stderr == ""
    assert [path.read_text() for path in recipe.parent.glob("rank-*.txt")] == ["cleaned up"] * 2


def test_a_mistake_is_reported_once_for_all_ranks(recipe):
    result = turnout("train", recipe, "train.global_batch=7", "--nproc", 2, status=2)
    assert (result.stderr.count("Error"), "Traceback" in result.stderr) == (1, False)


def test_resume_on_the_same_mesh_is_bit_exact_in_fp16(recipe):
    settings = [
        "precision.dtype=fp16",
        "mixin.growth_interval=4",
        "model.dropout=0.1",
        "checkpoint={every: 3, keep: 9}",
    ]
    run = train(recipe, *settings, nproc=2, quiet=True).run_dir
    whole = read_metrics(run)
    for step in (6, 8):
        (run / f"checkpoints/step-{step:06d}").rename(recipe.parent / f"lost-{step}")
    assert read_metrics(train(recipe, *settings, nproc=2, quiet=True).run_dir) == whole


@pytest.mark.parametrize("same_mesh", [False, True])
def test_a_run_keeps_one_curve_through_kills_signals_and_mesh_changes(tmp_path, same_mesh):
    counts, _ = survive(tmp_path, faults=3, seed=0, same_mesh=same_mesh)
    assert counts.total() == 3


INTERRUPTED = """
import os, signal, turnout

@turnout.hookimpl
def turnout_schedule():
    return []

if os.environ.get("RANK") == "1":
    signal.raise_signal(signal.SIGINT)
"""


def test_ctrl_c_to_one_rank_that_is_starting_ends_them_all(recipe):
    plugin = recipe.parent / "interrupted.py"
    plugin.write_text(INTERRUPTED)
    with forked("train", recipe, "--nproc=2", f"plugins={plugin}", log=(log := recipe.parent / "log")) as process:
        process.join(60)
        assert process.exitcode == 1
    assert "Rank 1 was ended by SIGINT" in log.read_text()
