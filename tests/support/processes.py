"""Starting training in the background, and watching the processes that it makes."""

import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.commands import TURNOUT


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.005)


def steps_logged(run_dir):
    path = run_dir / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(*arguments, **options):
    """A command in a session of its own, with both of its outputs in one pipe. It does not outlive the block."""
    command = [*TURNOUT, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            for member in [*process.children(recursive=True), process] if is_alive(process) else []:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
