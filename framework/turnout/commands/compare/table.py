"""The table of a comparison, as cells of text, and its forms for a terminal and for Markdown."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from turnout.base.terminal import printable
from turnout.base.units import rounded, scientific, size
from turnout.commands.compare.comparison import Comparison, Figures, Result

_NOTHING = "-"
_PIPE_WIDTH = 1000


@dataclass(frozen=True)
class Column:
    heading: str
    topic: str
    text: Callable[[Figures], str | None]
    relative: bool = False
    """Whether it is measured from the baseline, whose own cell would say nothing."""


def _maybe(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)


def _small(value: float, sign: str = "") -> str:
    """A gap, which may be of any magnitude."""
    return "0" if value == 0 else f"{value:{sign}.4f}" if abs(value) >= 1e-3 else f"{value:{sign}.1e}"


def _ratio(figures: Figures) -> str:
    low, high = figures.speed_ratio_spread
    return f"{figures.speed_ratio:.2f}x ({low:.2f}-{high:.2f})"


def _verdict(figures: Figures) -> str | None:
    if (noise := figures.noise) is None:
        return None
    return f"{_small(noise.gap, '+')}, {'inside' if noise.inside else 'OUTSIDE'} noise"


_COLUMNS = (
    Column("Parameters", "size", lambda f: None if f.parameters is None else rounded(f.parameters)),
    Column("Tokens", "size", lambda f: rounded(f.tokens)),
    Column("FLOPs", "size", lambda f: None if f.flops is None else scientific(f.flops)),
    Column("Final loss", "loss", lambda f: _maybe(f.loss, "{:.4f}")),
    Column("Val loss", "loss", lambda f: _maybe(f.val_loss, "{:.4f}")),
    Column("Largest gap", "loss", lambda f: None if f.max_loss_gap is None else _small(f.max_loss_gap), relative=True),
    Column("Seed noise", "seeds", lambda f: _small(f.noise.noise) if f.noise else None),
    Column("Final gap", "seeds", _verdict, relative=True),
    Column("Tokens/s", "speed", lambda f: f"{f.tokens_per_second:,.0f}"),
    Column("MFU", "speed", lambda f: _maybe(f.mfu, "{:.1%}")),
    Column("Speed ratio", "speed", _ratio, relative=True),
    Column("Peak memory", "costs", lambda f: None if f.peak_memory is None else size(f.peak_memory)),
    Column("Set-up", "costs", lambda f: _maybe(f.setup_seconds, "{:.1f} s")),
    Column("Warm-up", "costs", lambda f: f"{f.warm_up_seconds:.1f} s"),
)


def columns(comparison: Comparison) -> list[Column]:
    sets = [_of_set(name) for name in comparison.val_sets]
    shown = [column for column in _COLUMNS if column.topic != "seeds" or comparison.seeds > 1]
    after = [column.heading for column in shown].index("Val loss") + 1
    return [*shown[:after], *sets, *shown[after:]]


def _of_set(name: str) -> Column:
    return Column(f"Val {name}", "loss", lambda f: _maybe(f.val_sets.get(name), "{:.4f}"))


def cells(comparison: Comparison, result: Result, shown: list[Column]) -> list[str]:
    if result.figures is None:
        return [result.status, *[_NOTHING] * (len(shown) - 1)]
    is_baseline = result.name == comparison.baseline
    return ["baseline" if c.relative and is_baseline else c.text(result.figures) or _NOTHING for c in shown]


def legend(comparison: Comparison) -> list[str]:
    """How to read the table."""
    lines = ["Tokens/s leaves out set-up and warm-up, which include building kernels and compiling."]
    if noise := next((figures.noise for _, figures in comparison.finished if figures.noise), None):
        loss = "validation loss" if noise.metric == "val_loss" else "last step's loss"
        lines.append(
            f"Losses are means over {comparison.seeds} seeds. The final gap is in the {loss}, and the seed noise "
            "is two of its standard deviations between seeds."
        )
    return [*comparison.notes, *lines] if comparison.finished else []


def gist(error: str) -> str:
    """An error without its traceback, which the page and the JSON keep."""
    return error.splitlines()[-1] if "Traceback (most recent call last)" in error else error


def print_table(comparison: Comparison) -> None:
    """In one piece where the terminal is wide enough, and otherwise in as few as fit."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    unlimited = console.options.update_width(_PIPE_WIDTH)
    pieces: list[list[Column]] = []
    for topic in dict.fromkeys(column.topic for column in columns(comparison)):
        more = [column for column in columns(comparison) if column.topic == topic]
        if (
            pieces
            and console.measure(_table(comparison, pieces[-1] + more), options=unlimited).maximum <= console.width
        ):
            pieces[-1] += more
        else:
            pieces.append(more)
    for piece in pieces:
        console.line()
        console.print(_table(comparison, piece))
    console.line()
    for result in comparison.failed:
        console.print(
            Text(printable(f"{result.name} {result.status}: {gist(str(result.error))}"), "red"), soft_wrap=True
        )
    for line in legend(comparison):
        console.print(Text(printable(line), "dim"), soft_wrap=True)


def _table(comparison: Comparison, shown: list[Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Variant", overflow="fold")
    for column in shown:
        table.add_column(Text(printable(column.heading)), justify="right", no_wrap=True)
    for result in comparison.variants:
        row = map(Text, (printable(result.name), *cells(comparison, result, shown)))
        table.add_row(*row, style=None if result.figures else "red")
    return table


def markdown(comparison: Comparison) -> str:
    shown = columns(comparison)
    rows = [
        ["Variant", *(_literal(column.heading) for column in shown)],
        [":--", *["--:"] * len(shown)],
        *([_literal(result.name), *cells(comparison, result, shown)] for result in comparison.variants),
    ]
    failures = [f"{result.name} {result.status}: {gist(str(result.error))}" for result in comparison.failed]
    paragraphs = [
        f"**{_literal(comparison.title)}**: {_literal(comparison.description)}",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        "\n".join(f"- {_literal(line)}" for line in (*failures, *legend(comparison))),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _literal(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@]", r"\\\g<0>", " ".join(printable(text).split()))
