"""Progress of long work on data, on standard error: a bar in a terminal, and a plain line now and then in a pipe."""

__lazy_modules__ = ["rich.console", "rich.progress"]

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import Progress, TextColumn

from turnout.base.units import size

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_FRAMES = 10, 0.05


@contextmanager
def progress(description: str, total: int, unit: str | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number done so far, out of `total`. Without a `unit` these are bytes."""

    def amount(done: int) -> str:
        return f"{done:,} of {total:,} {unit}" if unit else f"{size(done)} of {size(total)}"

    if sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), TextColumn("{task.fields[amount]}"))
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(description, total=total, amount="")
            yield _at_most_every(_SECONDS_BETWEEN_FRAMES, lambda n: bar.update(task, completed=n, amount=amount(n)))
        return

    def line(done: int) -> None:
        with suppress(OSError):  # A full or closed pipe is no reason to stop the work.
            print(f"{description}: {amount(done)}", file=sys.stderr, flush=True)

    yield _at_most_every(_SECONDS_BETWEEN_LINES, line)


def _at_most_every(seconds: float, show: Callable[[int], None]) -> Callable[[int], None]:
    shown = time.monotonic()

    def report(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= seconds:
            shown = time.monotonic()
            show(done)

    return report
