import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

from turnout.api import RunError
from turnout.testing.ranks import run_ranks


def add_ranks(base):
    total = torch.ones(300, 300) @ torch.eye(300) * (base + dist.get_rank())
    dist.all_reduce(total)
    return dist.get_rank(), total[0, 0], os.environ.get("TURNOUT_TEST_VALUE")


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def rank_one_fails(how):
    if dist.get_rank() == 1:
        if how == "raise":
            raise KeyError("the cause")
        if how == "unpicklable":
            raise Unpicklable("this", "that")
        if how == "exit":
            os._exit(7)
        time.sleep(60)
    dist.barrier()


def test_results_come_in_rank_order_after_the_parent_has_used_threads(monkeypatch):
    torch.ones(2**20).exp().sum()
    monkeypatch.setenv("TURNOUT_TEST_VALUE", "set late")
    assert run_ranks(3, add_ranks, 10) == [(rank, 33, "set late") for rank in range(3)]
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("raise", KeyError, "(?s)the cause.*On rank 1.*rank_one_fails"),
        ("unpicklable", RunError, "Unpicklable: this and that"),
        ("exit", RunError, "rank 1 ended with status 7"),
        ("hang", RunError, "No result after 1 s from rank 0, rank 1"),
    ],
)
def test_a_failure_while_a_peer_waits_is_raised_and_leaves_no_process(how, kind, message):
    with pytest.raises(kind, match=message):
        run_ranks(2, rank_one_fails, how, timeout=1 if how == "hang" else 60)
    assert not multiprocessing.active_children()
