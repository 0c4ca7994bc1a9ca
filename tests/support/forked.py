"""Commands in processes that are forked from one that has imported PyTorch, which saves seconds each.

A command and its ranks are real processes, and run from `__main__` on. Only the start of an interpreter is left out.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from multiprocessing.reduction import DupFd
from operator import methodcaller
from types import SimpleNamespace

import psutil
import torch

from turnout.launch import launcher
from turnout.launch.signals import STOP_SIGNALS
from turnout.testing import ranks

ranks.PRELOADED.append("tests.support.preloaded")


@contextmanager
def forked(*arguments, log, errors=None, module="turnout", cwd=".", env=None):
    """`python -m MODULE ARGUMENTS` in a session of its own. It does not outlive the block.

    Both of its outputs go to the file `log`, unless there is another file for `errors`.
    """
    log.write_bytes(b"")
    with log.open("a") as output, (errors or log).open("a") as error_output:
        outputs = _Descriptor(output.fileno()), _Descriptor(error_output.fileno())
        process = _from_server(_command, module, [*map(str, arguments)], os.environ | (env or {}), cwd, outputs)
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


def fork_ranks_from_server():
    """From now on, the ranks that this process launches come from the fork server."""

    def start(arguments, environment):
        return _from_server(_rank_of_server, arguments, environment, (_Descriptor(1), _Descriptor(2)))

    _launch_ranks_with(start)


def _from_server(target, *arguments):
    multiprocessing.set_forkserver_preload(ranks.PRELOADED)
    process = multiprocessing.get_context("forkserver").Process(target=target, args=arguments)
    process.start()
    return process


def _from_this_process(arguments, environment):
    process = multiprocessing.get_context("fork").Process(target=_main, args=("turnout", arguments, environment))
    # A signal must not find the rank with the launcher's handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    process.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return process


def _launch_ranks_with(start):
    def popen(command, env, stdin):
        return _Rank(start(command[command.index("turnout") + 1 :], env))

    launcher.subprocess = SimpleNamespace(Popen=popen, DEVNULL=subprocess.DEVNULL)


def _command(module, arguments, environment, cwd, outputs):
    os.setsid()
    os.chdir(cwd)
    _redirect(outputs)
    _launch_ranks_with(_from_this_process)
    _main(module, arguments, environment)


def _rank_of_server(arguments, environment, outputs):
    _redirect(outputs)
    # A rank ends with its parent. That is the server here, which ends with the launcher's process.
    _main("turnout", arguments, environment | {launcher._LAUNCHER: str(os.getppid())})


def _redirect(outputs):
    for standard, descriptor in enumerate(outputs, start=1):
        os.dup2(descriptor, standard)
        os.close(descriptor)


def _main(module, arguments, environment):
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.clear()
    os.environ.update(environment)
    # A process that has used OpenMP's threads cannot fork its ranks.
    torch.set_num_threads(1)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


class _Descriptor(int):
    """An open file, as an argument for a new process."""

    def __reduce__(self):
        return methodcaller("detach"), (DupFd(int(self)),)


class _Rank:
    """What the launcher uses of `subprocess.Popen`."""

    def __init__(self, process):
        self._process, self.terminate, self.kill, self.wait = process, process.terminate, process.kill, process.join

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self._process.pid, number)
