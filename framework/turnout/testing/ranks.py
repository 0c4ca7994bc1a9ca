"""Run a function on several real ranks, for tests of anything that communicates."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from turnout.base.errors import RunError

PRELOADED = ["turnout.api", "torch.distributed.fsdp", "torch.distributed.pipelining", "torch._dynamo"]
"""Imported once, by the fork server, so that ranks start in a fraction of a second."""
_GRACE_SECONDS = 2
"""How long a rank that has succeeded may take to clean up."""
_LEAVE = b"leave"


def run_ranks[Result](count: int, function: Callable[..., Result], *args: Any, timeout: float = 120) -> list[Result]:
    """What `function(*args)` returns on each of `count` ranks, in a gloo group on loopback, with a thread each.

    The function, its arguments and its result are pickled, so the function must be importable. The first error
    on any rank is raised here, with that rank's traceback as a note. No rank outlives the call.
    """
    with closing(Ranks(count)) as ranks:
        return ranks.run(function, *args, timeout=timeout)


class Ranks:
    """Ranks that start at the first call of `run`, and stay for the next. An error ends them, and so does `close`."""

    def __init__(self, count: int) -> None:
        self._count, self._processes = count, dict[Connection, BaseProcess]()
        self._cleanup = ExitStack()

    def run[Result](self, function: Callable[..., Result], *args: Any, timeout: float = 120) -> list[Result]:
        """As `run_ranks`."""
        job = pickle.dumps((function, args))
        try:
            if not self._processes:
                self._start()
            for inbox in self._processes:
                inbox.send_bytes(job)
            return _collect(self._processes, timeout)
        except BaseException:
            # The other ranks may be waiting in a collective.
            self._kill()
            raise

    def close(self) -> None:
        try:
            for inbox in self._processes:
                inbox.send_bytes(_LEAVE)
            for process in self._processes.values():
                process.join(_GRACE_SECONDS)
        finally:
            self._kill()

    def _start(self) -> None:
        # A fork of this process would hang if it had used OpenMP. The server has only ever imported.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        store = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="turnout-ranks-")), "store")
        for rank in range(self._count):
            inbox, outbox = context.Pipe()
            settings = (rank, self._count, store, dict(os.environ), outbox)
            process = context.Process(target=_serve, args=settings, name=f"rank {rank}")
            process.start()
            self._processes[inbox] = process
            outbox.close()

    def _kill(self) -> None:
        processes, self._processes = self._processes, {}
        for process in processes.values():
            process.kill()
        for inbox, process in processes.items():
            process.join()
            inbox.close()
        self._cleanup.close()


def _collect(ranks: dict[Connection, BaseProcess], timeout: float) -> list[Any]:
    results: dict[Connection, Any] = {}
    deadline = time.monotonic() + timeout
    while pending := [inbox for inbox in ranks if inbox not in results]:
        ready = cast(list[Connection], wait(pending, max(0, deadline - time.monotonic())))
        if not ready:
            raise RunError(f"No result after {timeout:g} s from {', '.join(ranks[inbox].name for inbox in pending)}.")
        # All are read before any error is raised: a rank's death is the cause of its peers' errors.
        for result, error in [_receive(inbox, ranks[inbox]) for inbox in ready]:
            if error is not None:
                raise error
            results[ready.pop(0)] = result
    return [results[inbox] for inbox in ranks]


def _receive(inbox: Connection, process: BaseProcess) -> Any:
    try:
        return pickle.loads(inbox.recv_bytes())
    except EOFError:
        process.join()
        raise RunError(f"The process of {process.name} ended with status {process.exitcode} and no result.") from None


def _serve(rank: int, count: int, store: Path, environment: dict[str, str], outbox: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    # Leaving unbidden would break the peers' connections, and their errors would hide this rank's.
    for job in iter(outbox.recv_bytes, _LEAVE):
        try:
            if not dist.is_initialized():
                dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
            function, args = pickle.loads(job)
            # Plain pickling copies tensors, where the connection's own would share memory with a process about to end.
            report = pickle.dumps((function(*args), None))
        except BaseException as error:
            report = pickle.dumps((None, _portable(error, rank)))
        sys.stdout.flush()
        sys.stderr.flush()
        outbox.send_bytes(report)


def _portable(error: BaseException, rank: int) -> BaseException:
    """The error, or its text if pickling cannot carry it, with the traceback that pickling drops."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RunError(f"{type(error).__name__}: {error}")
    copy.add_note(f"On rank {rank}:\n{''.join(traceback.format_exception(error))}")
    return copy


def _exit_with_parent() -> None:
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)
