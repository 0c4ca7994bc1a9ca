"""A run that changes its node count keeps one unbroken curve."""

import os
import socket
import sys

import pytest

from tests.support.commands import losses, write_recipe
from tests.support.processes import is_alive, started, steps_logged, wait_until
from turnout import train


@pytest.mark.parametrize(("canonical", "node_counts"), [(2, (2, 3, 4)), (64, (1, 2, 3))])
def test_each_new_node_count_continues_the_curve(tmp_path, canonical, node_counts):
    recipe = write_recipe(tmp_path, model={"dropout": 0.1}, partitioner={"num_canonical_nodes": canonical})
    for nodes, stop in zip(node_counts, (3, 5, 8), strict=True):
        run = train(recipe, f"train.stop_at={stop}", nodes=nodes, quiet=True).run_dir
    assert losses(run) == pytest.approx(losses(train(recipe, f"run_dir={tmp_path / 'alone'}").run_dir), rel=1e-5)


def test_torchrun_agents_lose_a_node_gain_another_and_go_on(tmp_path):
    """The newcomer's restart count is not the survivor's, and the store still holds the lost rank's address."""
    recipe = write_recipe(tmp_path, train={"steps": 60}, optimizer={"lr": 1e-4}, checkpoint={"every": 5})
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def agent(is_host):
        meeting = f"is_host={is_host},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=4"
        return started(
            *(
                "--nnodes=2:3",
                "--nproc-per-node=1",
                "--max-restarts=5",
                "--local-addr=127.0.0.1",
                "--rdzv-backend=c10d",
            ),
            *(f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={meeting}", "-m", "turnout", "train", recipe),
            program=[sys.executable, "-m", "torch.distributed.run"],
            env=os.environ
            | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"},
        )

    with agent(1) as survivor, agent(0) as lost:
        wait_until(lambda: steps_logged(tmp_path / "run") > 12)
        orphans = lost.children()
        lost.kill()
        wait_until(lambda: not any(map(is_alive, orphans)))
        with agent(0):
            output = survivor.communicate(timeout=200)[0]
    assert (survivor.returncode, "Resuming from step-" in output) == (0, True), output
    assert losses(tmp_path / "run") == pytest.approx(
        losses(train(recipe, f"run_dir={tmp_path / 'alone'}").run_dir), rel=1e-4
    )
