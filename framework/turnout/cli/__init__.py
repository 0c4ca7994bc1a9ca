"""The command line. Each command is a function in a module of its own, which imports torch only when it runs."""

__lazy_modules__ = ["importlib.metadata"]

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any, NoReturn

import typer

from turnout.base.redaction import redact
from turnout.base.terminal import printable
from turnout.cli.plugins import plugins as plugin_commands
from turnout.launch.launcher import end_with_launcher, report_failure

COMMANDS = ("train", "check", "compare", "samples", "prepare", "eval", "generate", "export", "schema")


def _version(wanted: bool) -> None:
    if wanted:
        print(f"turnout {version('turnout')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version and exit.")] = False,
) -> None:
    """Train GPT-style language models from YAML recipes. Start with: turnout train quickstart"""


def application() -> typer.Typer:
    app = typer.Typer(callback=_options, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for name in COMMANDS:
        app.command(name)(getattr(import_module(f"turnout.cli.{name}"), name))
    app.add_typer(plugin_commands, name="plugins")
    return app


def main() -> None:
    """Run a command. A user's mistake exits with 2 and no traceback, and a failed run with 1."""
    _occupy_standard_descriptors()
    end_with_launcher()
    warnings.formatwarning = _plain_warning
    arguments, sys.argv = sys.argv[1:], list(map(redact, sys.argv))  # Loggers such as W&B record the command line.
    try:
        with _no_teardown_in_a_rank():
            application()(arguments, prog_name="turnout")
    except Exception as error:
        status = report_failure(error)
        if "RANK" in os.environ:
            # Tearing down a process group can wait for ever on ranks that are inside a collective.
            _exit_now(status)
        sys.exit(status)


def _occupy_standard_descriptors() -> None:
    """If one was closed, the next file to be opened would get its number, and with it whatever a library prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextmanager
def _no_teardown_in_a_rank() -> Iterator[None]:
    """End a rank once its threads and exit handlers are done, and before the interpreter is taken apart.

    Device meshes keep gloo's workers alive after `destroy_process_group`. One that lets go of its last tensor late
    asks a dying interpreter for its lock, and that aborts the process.
    """
    status = 1
    if "RANK" in os.environ:
        atexit.register(lambda: _exit_now(status))  # The first handler to be registered is the last to run.
    try:
        yield
    except SystemExit as ending:  # Typer ends every command with this.
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise


def _exit_now(status: int) -> NoReturn:
    """Exit with no teardown. That would have flushed standard output, and any file that a plugin left open."""
    gc.unfreeze()
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                file.flush()
    os._exit(status)


def _plain_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return printable(f"Warning: {message}\n")
