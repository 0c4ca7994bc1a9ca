"""Local ranks: starting them, passing signals on, and ending them all when one fails. This imports no torch."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from turnout.base.environment import MEETING_PLACE, describe_caller, meeting_place, usable_cores
from turnout.base.errors import Interrupted, RunError, UserError, failure_of
from turnout.base.terminal import tell
from turnout.launch.signals import STOP_SIGNALS, StopRequest

MAX_RANKS = 256
_LAUNCHER = "TURNOUT_LAUNCHER_PID"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_POLL_SECONDS = 0.05
_LAST_SECONDS = 600
"""How long ranks have to save and end. They end each other much sooner, unless none of them can run at all."""
_NO_FAILURE = {None, 0, *(128 + number for number in STOP_SIGNALS)}


def launch(arguments: Sequence[str], nproc: int, nodes: int = 1) -> str:
    """Run `turnout ARGUMENTS` on `nproc` ranks for each of `nodes` pretended nodes, and return what they hand back.

    They meet in a private folder, and listen on loopback alone.
    """
    size = nodes * nproc
    if nodes < 1 or not 1 <= size <= MAX_RANKS:
        raise UserError(f"One machine runs from 1 to {MAX_RANKS} ranks, not {size}. Change --nproc.")
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        raise UserError("A launcher such as torchrun has already started this rank. Leave --nproc out.")
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="turnout-") as folder, StopRequest() as stop:
        shared = {
            "OMP_NUM_THREADS": str(max(1, usable_cores() // size)),
            **os.environ,
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(nproc),
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK),
            MEETING_PLACE: folder,
            _LAUNCHER: str(os.getpid()),
            **describe_caller(),
        }
        try:
            for rank in range(size):
                environment = shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
                # -P: as with the `turnout` command, a file in the working folder must not shadow a module.
                command = [sys.executable, "-P", "-m", "turnout", *arguments]
                ranks.append(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL))
            _wait(ranks, stop)
            statuses = [rank.poll() for rank in ranks]
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        return _result(Path(folder), statuses, stop)


def _wait(ranks: Sequence[subprocess.Popen[bytes]], stop: StopRequest) -> None:
    """Until all ranks have ended, or one has failed."""
    passed_on, waited = False, 0.0
    while True:
        statuses = {rank.poll() for rank in ranks}
        if None not in statuses or statuses - _NO_FAILURE:
            return
        if stop.is_set() and not passed_on:
            # As SIGTERM, since a terminal has sent its Ctrl-C to the ranks too, and a second one would end them.
            passed_on = True
            for rank in ranks:
                rank.terminate()
                rank.send_signal(signal.SIGCONT)  # One that was suspended can then save with the others.
        if passed_on or statuses != {None}:
            waited += _POLL_SECONDS
        if waited > _LAST_SECONDS:
            late = next(number for number, rank in enumerate(ranks) if rank.returncode is None)
            raise RunError(f"Rank {late} did not end within {_LAST_SECONDS} seconds, and was killed.")
        time.sleep(_POLL_SECONDS)


def _result(folder: Path, statuses: Sequence[int | None], stop: StopRequest) -> str:
    if not any(statuses):
        return (folder / "result").read_text(encoding="utf-8")
    # The first failure is the cause. Later ones are only the other ranks noticing, as they do when one is killed.
    failures = sorted(folder.glob("failure-*"))
    killed = [(rank, -status) for rank, status in enumerate(statuses) if status is not None and status < 0]
    if killed or not failures:
        stop.raise_if_set()
    if killed:
        raise RunError(f"Rank {killed[0][0]} was ended by {signal.Signals(killed[0][1]).name}.")
    if failures:
        _, _, rank, status = failures[0].name.split("-")
        message = failures[0].read_text(encoding="utf-8")
        raise UserError(message) if status == "2" else RunError(f"Rank {rank} failed: {message}")
    worst = max(filter(None, statuses))
    raise Interrupted(worst - 128) if worst > 128 else RunError(f"A rank exited with status {worst}.")


def hand_back(result: str) -> None:
    """Give the launcher, if there is one, its result."""
    if (folder := meeting_place()) is not None and os.environ["RANK"] == "0":
        (folder / "result").write_text(result, encoding="utf-8")


def hand_back_failure(message: str, status: int) -> bool:
    """Give the launcher this rank's error to report, once for all ranks. False if that cannot be done."""
    if (folder := meeting_place()) is None:
        return False
    draft = folder / f"draft-{os.environ['RANK']}"
    try:
        draft.write_text(message, encoding="utf-8", errors="backslashreplace")
        draft.rename(folder / f"failure-{time.monotonic_ns():020d}-{os.environ['RANK']}-{status}")
    except OSError:
        return False
    return True


def report_failure(error: BaseException) -> int:
    """Tell the launcher, or else the user, why this process ends, and return its exit status."""
    message, status = failure_of(error)
    if not isinstance(error, Interrupted) and not hand_back_failure(message, status):
        rank = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        tell(f"Error{rank}: {message}")
    return status


def end_process(error: BaseException) -> NoReturn:
    """From any thread, and whatever the main thread is stuck in."""
    os._exit(report_failure(error))


def end_with_launcher() -> None:
    """Make a rank exit when its launcher is gone, since one that was killed cannot end its ranks."""
    if _LAUNCHER not in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    launcher = int(os.environ.get(_LAUNCHER) or os.getppid())
    # Before the loop, Ctrl-C must kill a rank as other signals do. After an orderly exit the rest would wait for it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(4 * _POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="launcher watch", daemon=True).start()
