"""A launch on standard output: a live progress bar in a terminal, and plain lines in a pipe."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.control import Control
from rich.progress_bar import ProgressBar
from rich.segment import ControlType
from rich.table import Table
from rich.text import Text

from turnout.base.terminal import printable, takes_output, tell
from turnout.launch.reporter import Reporter, Summary

_REDRAW_SECONDS = 0.2
_LINES = 20
"""A pipe gets about this many lines of progress, and one at least each minute."""


def reporter_for_stdout() -> Reporter:
    if sys.stdout is None or sys.stdout.closed:
        return Reporter()
    live = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    return _Harmless(ProgressBarReporter() if live else LineReporter())


class _Harmless(Reporter):
    """Passes everything on while standard output takes it. One that is full, closed or unread costs only the text."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._lost = reporter, False

    def header(self, rows: Mapping[str, str]) -> None:
        self._try(self._reporter.header, rows)

    def note(self, text: str) -> None:
        self._try(self._reporter.note, text)

    def begin(self, steps: range, total: int, step_tokens: int) -> None:
        self._reporter.begin(steps, total, step_tokens)

    def step(self, metrics: Mapping[str, Any]) -> None:
        self._try(self._reporter.step, metrics, patience=0)

    def end(self, summary: Summary, *, complete: bool) -> None:
        self._try(lambda summary: self._reporter.end(summary, complete=complete), summary)

    def _try[Value](self, show: Callable[[Value], None], value: Value, patience: float = 1) -> None:
        if self._lost or not takes_output(sys.stdout, patience):
            return
        try:
            show(value)
        except (OSError, ValueError, SystemExit) as error:  # rich exits on a broken pipe.
            self._lost = True
            with suppress(OSError, ValueError), Path(os.devnull).open("w") as nowhere:
                # What is left in the buffer would fail again at exit, and change the status.
                os.dup2(nowhere.fileno(), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError | SystemExit):
                tell(f"Warning: the run goes on without its standard output: {error}")


class LineReporter(Reporter):
    """Plain lines, each flushed."""

    def header(self, rows: Mapping[str, str]) -> None:
        for topic, text in rows.items():
            self.note(f"{topic:<12} {text}")

    def note(self, text: str) -> None:
        print(_encodable(text), flush=True)

    def begin(self, steps: range, total: int, step_tokens: int) -> None:
        self._steps, self._total, self._step_tokens = steps, total, step_tokens
        self._shown, self._step_seconds = time.monotonic(), 0.0

    def step(self, metrics: Mapping[str, Any]) -> None:
        step, steps = metrics["step"], self._steps
        # The first step warms up, so the average starts anew at the second.
        weight = max(0.05, 1 / max(1, step - steps[0]))
        self._step_seconds += weight * (metrics["step_seconds"] - self._step_seconds)
        regular = step in (steps[0], steps[-1]) or step % max(1, len(steps) // _LINES) == 0
        self._show(metrics, milestone=regular or "val_loss" in metrics)

    def end(self, summary: Summary, *, complete: bool) -> None:
        state = "Finished" if complete else "Stopped and saved"
        figures = [f"loss {_number(summary.loss)}"]
        if summary.val_loss is not None:
            figures.append(f"val_loss {_number(summary.val_loss)}")
        if (speed := summary.speed) is not None:
            figures.append(f"{speed.tokens_per_second:,.0f} tokens/s")
            figures += [f"MFU {speed.mfu:.1%}"] if speed.mfu else []
            figures.append(f"peak memory {speed.peak_memory / 2**20:,.0f} MiB")
            figures += [f"{speed.skipped_steps} step(s) skipped"] if speed.skipped_steps else []
        self.note(f"{state} at step {summary.step}: {', '.join(figures)}. The run is in {summary.run_dir}")

    def _show(self, metrics: Mapping[str, Any], *, milestone: bool) -> None:
        if milestone or time.monotonic() > self._shown + 60:
            self._shown = time.monotonic()
            self.note(f"{self._position(metrics)}  {self._figures(metrics)}")

    def _position(self, metrics: Mapping[str, Any]) -> str:
        return f"step {metrics['step']:>{len(str(self._total))}}/{self._total}"

    def _figures(self, metrics: Mapping[str, Any]) -> str:
        left = timedelta(seconds=round((self._steps[-1] - metrics["step"]) * self._step_seconds))
        text = f"loss {_number(metrics['loss'])}  {self._step_tokens / self._step_seconds:,.0f} tokens/s  {left} left"
        return text + (f"  val_loss {_number(metrics['val_loss'])}" if "val_loss" in metrics else "")


class ProgressBarReporter(LineReporter):
    """The bar is redrawn between steps. A thread of its own would take turns from the training loop."""

    def __init__(self) -> None:
        self._console = Console(highlight=False)

    def header(self, rows: Mapping[str, str]) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold cyan", no_wrap=True)
        table.add_column(overflow="fold")
        for topic, text in rows.items():
            table.add_row(topic, Text(_encodable(text)))
        self._console.print(table)

    def note(self, text: str) -> None:
        self._erase_bar()
        self._console.print(Text(_encodable(text), "yellow" if text.startswith("Warning") else ""), soft_wrap=True)

    def _show(self, metrics: Mapping[str, Any], *, milestone: bool) -> None:
        if "val_loss" in metrics or metrics["step"] == self._steps[0]:
            super()._show(metrics, milestone=True)
        elif time.monotonic() > self._shown + _REDRAW_SECONDS:
            self._shown = time.monotonic()
            position, figures = self._position(metrics), self._figures(metrics)
            width = min(40, self._console.width - len(position) - len(figures) - 5)
            bar = self._console.render(ProgressBar(self._total, metrics["step"], width=max(1, width)))
            line = Text.assemble(position, "  ", *((part.text, part.style or "") for part in bar), "  ", figures)
            with self._console:
                self._erase_bar()
                self._console.print(line, end="\r", no_wrap=True, overflow="crop")

    def _erase_bar(self) -> None:
        self._console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"
