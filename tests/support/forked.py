"""The `turnout` command in processes that are forked from one that has imported PyTorch, which saves seconds each.

The launcher and its ranks run Turnout's own code from `cli.main` on. Only the start of a fresh interpreter is left out.
"""

import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import torch

from turnout import cli
from turnout.launch import launcher
from turnout.launch.signals import STOP_SIGNALS

PRELOADED = [
    *("torch.distributed.fsdp", "torch.distributed.pipelining", "torch._dynamo"),
    *("turnout.api", "turnout.launch.rank", "turnout_plugins.mesh.distributed", __name__),
]


@contextmanager
def forked(*arguments, log):
    """A command in a session of its own, with both of its outputs in the file `log`. It does not outlive the block."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=_command, args=([*map(str, arguments)], dict(os.environ), log))
    process.start()
    try:
        yield process
    finally:
        for member in family(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.join()


def family(process):
    """A command's process and then its ranks, while it runs."""
    with suppress(psutil.NoSuchProcess):
        if process.is_alive():
            return [top := psutil.Process(process.pid), *top.children()]
    return []


def _command(arguments, environment, log):
    os.setsid()
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    launcher.subprocess = SimpleNamespace(Popen=_Rank, DEVNULL=None)
    _main(arguments, environment)


def _main(arguments, environment):
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.argv = ["turnout", *arguments]
    cli.main()


class _Rank:
    """What the launcher uses of `subprocess.Popen`."""

    def __init__(self, command, env, stdin):
        arguments = command[command.index("turnout") + 1 :]
        process = multiprocessing.get_context("fork").Process(target=_main, args=(arguments, env))
        # A signal must not find the rank with the launcher's handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._process, self.terminate, self.kill, self.wait = process, process.terminate, process.kill, process.join

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self._process.pid, number)
