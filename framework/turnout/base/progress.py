"""Progress of long work on data, on standard error: a bar in a terminal, and a plain line now and then in a pipe."""

__lazy_modules__ = ["rich.console", "rich.progress"]

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn

from turnout.base.units import size

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(description: str, total: int, unit: str | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number done so far, out of `total`. Without a `unit` these are bytes."""

    def amount(done: int) -> str:
        return f"{done:,} of {total:,} {unit}" if unit else f"{size(done)} of {size(total)}"

    if sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), TextColumn("{task.fields[amount]}"))
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(description, total=total, amount="")
            yield lambda done: bar.update(task, completed=done, amount=amount(done))
        return

    shown = time.monotonic()

    def report(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            print(f"{description}: {amount(done)}", file=sys.stderr, flush=True)

    yield report
