__lazy_modules__ = ["tests.support.forked", "tests.support.store"]

import os
import signal

import pytest
from hypothesis import settings

from tests.support.commands import write_recipe
from tests.support.forked import fork_ranks_from_server
from tests.support.store import Bucket, Proxy, moto_server, store_environment
from turnout.base.locations import cache_folder

# Idle OpenMP threads would spin on the cores that other tests need. This is read when torch is first imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Property tests draw the same examples every time, and no test depends on how fast the machine is.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# A suite that is started in the background ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

_FIRST = (
    "mesh",
    "storage",
    "pairs",
    "testing",
    "launch",
    "kernels",
    "commands",
    "docs",
    "registry",
    "checkpoints",
    "blocks",
)
"""The folders with the longest files."""


def pytest_collection_modifyitems(items):
    """Leave short files for the end, so that the workers finish together."""
    order = {f"tests/{folder}": place for place, folder in enumerate(_FIRST)}
    items.sort(key=lambda item: order.get("/".join(item.nodeid.split("/")[:2]), len(order)))


@pytest.fixture(scope="session", autouse=True)
def forked_ranks():
    """`train(nproc=2)` and its like fork their ranks. A command in a fresh interpreter starts them as users' do."""
    fork_ranks_from_server()


@pytest.fixture
def recipe(tmp_path):
    """A recipe for a few steps of a very small model. Its run folder is `run`, beside it."""
    return write_recipe(tmp_path)


@pytest.fixture(scope="session")
def proxy():
    """Before moto's server, or before one that already listens on the loopback port in `TURNOUT_TEST_S3_PORT`."""
    with moto_server() as port:
        yield (server := Proxy(int(os.environ.get("TURNOUT_TEST_S3_PORT", port))))
        server.shutdown()
        server.server_close()


@pytest.fixture
def bucket(proxy, monkeypatch, tmp_path):
    for name, value in store_environment(proxy.server_port).items():
        monkeypatch.setenv(name, value)
    # Pieces and drafts go to a cache of the test's own, and kernels are not built again.
    (cache := tmp_path / "cache").mkdir()
    (cache / "kernels").symlink_to(cache_folder("kernels"))
    monkeypatch.setenv("TURNOUT_CACHE", str(cache))
    proxy.reset()
    return Bucket(proxy)
