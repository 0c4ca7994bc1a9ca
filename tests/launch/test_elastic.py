"""A run that changes its node count keeps one unbroken curve."""

import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import psutil
import pytest
import torch.distributed as dist

from tests.support.commands import losses, with_schedule, write_recipe
from tests.support.forked import forked
from tests.support.processes import is_alive, steps_logged, wait_until
from turnout import train
from turnout.base.errors import Interrupted
from turnout.launch.folder import RunFolder
from turnout.testing import run_ranks


@pytest.mark.parametrize(("canonical", "node_counts"), [(2, (2, 3, 4)), (64, (1, 2, 3))])
def test_each_new_node_count_continues_the_curve(tmp_path, canonical, node_counts):
    recipe = write_recipe(tmp_path, model={"dropout": 0.1}, partitioner={"num_canonical_nodes": canonical})
    for nodes, stop in zip(node_counts, (3, 5, 8), strict=True):
        with forked("train", recipe, f"train.stop_at={stop}", "--nodes", nodes, log=tmp_path / "log") as process:
            process.join()
        assert process.exitcode == 0, (tmp_path / "log").read_text()
    alone = train(recipe, f"run_dir={tmp_path / 'alone'}").run_dir
    assert losses(tmp_path / "run") == pytest.approx(losses(alone), rel=1e-5)


def train_until_rank_1_is_terminated(recipe):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2")

    def terminate():
        wait_until(lambda: steps_logged(recipe.parent / "run"))
        os.kill(os.getpid(), signal.SIGTERM)

    if dist.get_rank() == 1:
        threading.Thread(target=terminate).start()
    try:
        return train(recipe, "train.steps=100000", quiet=True)
    except Interrupted as interruption:
        return interruption.signal_number


def test_every_rank_is_interrupted_when_one_is(recipe):
    """An agent whose ranks exit with 0 takes the job for finished, and leaves it."""
    assert run_ranks(2, train_until_rank_1_is_terminated, recipe) == [signal.SIGTERM] * 2


PACED = """
import os, time
from turnout_plugins.schedules import Cosine

class Custom(Cosine):
    def factor(self, step, steps):
        if "RANK" in os.environ:
            time.sleep(0.1)
        return super().factor(step, steps)
"""
"""Ranks that train while a node starts or is missed would otherwise take all the cores, for hundreds of steps."""


@contextmanager
def torchrun(arguments, port, logs, *, is_host, share_store):
    """One node's agent, on loopback."""
    # With a shared store, an agent that misses the first rendezvous can never join, so the others wait longer for it.
    last_call = 15 if share_store else 2
    meeting = f"is_host={int(is_host)},last_call_timeout={last_call},keep_alive_interval=1,keep_alive_max_attempt=5"
    environment = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(not share_store)),
    }
    with forked(
        *("--nnodes=2:3", "--nproc-per-node=1", "--max-restarts=5", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"),
        *(f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={meeting}", "-m", "turnout", "train", *arguments),
        module="torch.distributed.run",
        log=next(logs),
        env=environment,
    ) as process:
        yield psutil.Process(process.pid)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
def test_torchrun_agents_gain_or_lose_a_node_and_go_on(tmp_path, before, after):
    """A node can join only if agents do not share their store. One that they share still has the old addresses."""
    recipe = write_recipe(tmp_path, train={"steps": 10**6}, optimizer={"lr": 1e-4}, checkpoint={"every": 4})
    run = RunFolder(tmp_path / "run")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    paced, logs = with_schedule(tmp_path, PACED), (tmp_path / f"agent-{number}.log" for number in count())
    agent = partial(torchrun, (recipe, *paced, "--quiet"), port, logs, share_store=after < before)

    def train_a_while_on(nodes):
        wait_until(lambda: run.recipe.exists() and f"nodes: {nodes}\n    nproc" in run.recipe.read_text())
        target = steps_logged(run.path) + 10
        wait_until(lambda: steps_logged(run.path) >= target)

    with ExitStack() as stack:
        # An agent that finds no host backs off for a random time, and could miss the rendezvous's last call.
        host = stack.enter_context(agent(is_host=True))
        wait_until(lambda: any(connection.laddr.port == port for connection in host.net_connections()))
        agents = [stack.enter_context(agent(is_host=False)) for _ in range(before - 1)]
        train_a_while_on(before)
        if after > before:
            stack.enter_context(agent(is_host=False))
        else:
            orphans = agents[-1].children()
            agents[-1].kill()
            wait_until(lambda: not any(map(is_alive, orphans)))
        train_a_while_on(after)
        curve = [line["loss"] for line in run.read_metrics()]
    assert not list(run.path.glob("unsaved-*"))
    alone = train(recipe, *paced, f"run_dir={tmp_path / 'alone'}", f"train.stop_at={len(curve)}").run_dir
    assert curve == pytest.approx(losses(alone), rel=1e-4)
