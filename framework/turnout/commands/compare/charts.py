"""The charts of a comparison: SVG for the page, and one PNG for a pull request."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from turnout.base.terminal import printable
from turnout.base.units import size
from turnout.commands.compare.comparison import Comparison, Points, Result

_PALETTE = ("#2f6fde", "#ea7b1c", "#16a37f", "#d6456f", "#8a5cd6", "#c4a000", "#1aa3c9", "#9a6a4a")
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_INK, _MUTED, _GRID = "#1c2330", "#667085", "#e4e7ec"
_STYLE = {
    "font.size": 10,
    "text.color": _INK,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "turnout",
    "axes.labelcolor": _MUTED,
    "axes.edgecolor": _GRID,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "grid.color": _GRID,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.labelcolor": _MUTED for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}
_LONGEST_LABEL = 44


def colour(comparison: Comparison, result: Result) -> str:
    return _PALETTE[comparison.variants.index(result) % len(_PALETTE)]


def dashes(comparison: Comparison, result: Result) -> str:
    """What tells variants apart once the colours run out."""
    return _DASHES[comparison.variants.index(result) // len(_PALETTE) % len(_DASHES)]


def draw_loss(axes: Axes, comparison: Comparison) -> None:
    count = len(comparison.finished)
    for order, (result, _) in enumerate(comparison.finished):
        # Each line is thinner than the one below it, so that equal curves all stay in sight.
        thickness = (count - 1 - order) / max(1, count - 1)
        _line(axes, comparison, result, "loss", linewidth=1.1 + 2.5 * thickness)
        _line(axes, comparison, result, "val_loss", marker="o", markersize=4 + 4 * thickness, linewidth=0, zorder=3)
    _by_step(axes)


def draw_gap(axes: Axes, comparison: Comparison) -> None:
    if comparison.seed_noise:
        steps, noise = _apart(comparison.seed_noise)
        axes.fill_between(steps, [-value for value in noise], noise, color=_MUTED, alpha=0.15, linewidth=0)
    for result, _ in comparison.finished:
        _line(axes, comparison, result, "gap", linewidth=1.2)
    _by_step(axes)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.3g}"))


def _line(axes: Axes, comparison: Comparison, result: Result, curve: str, **style: Any) -> None:
    points = getattr(result.curves, curve)
    style |= {"marker": "o"} if len(points) == 1 else {}
    gid = f"{curve}-variant-{comparison.variants.index(result)}"
    axes.plot(*_apart(points), color=colour(comparison, result), linestyle=dashes(comparison, result), gid=gid, **style)


def _apart(points: Points) -> tuple[list[int], list[float]]:
    return [step for step, _ in points], [value for _, value in points]


def _by_step(axes: Axes) -> None:
    axes.grid(axis="y")
    axes.set_xlabel("step")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))


def svg(draw: Callable[[Axes, Comparison], None], comparison: Comparison) -> str:
    """An `svg` element that takes its greys from the page. It has none of the user's text."""
    with _figure(5.4, 3.3, 0.04) as figure:
        draw(figure.subplots(), comparison)
        file = io.StringIO()
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    text = file.getvalue()
    return text[text.index("<svg") :].replace(_MUTED, "var(--muted)").replace(_GRID, "var(--line)")


def png(comparison: Comparison) -> bytes:
    """Loss, gap, speed and memory. The names beside the bars are the legend for all four."""
    bars = 0.3 * len(comparison.variants) + 0.3
    with _figure(10, 4.5 + bars, 0.14) as figure:
        heading, curves, costs = figure.subfigures(3, squeeze=False, height_ratios=[0.75, 3.3, bars + 0.45]).flat
        heading.text(0.014, 0.48, _shortened(comparison.title, 80), size=14, weight="bold")
        heading.text(0.014, 0.12, _shortened(comparison.description, 125), color=_MUTED)
        loss, gap = curves.subplots(1, 2)
        draw_loss(loss, comparison)
        loss.set_title("Loss" + (" (dots: validation)" if any(r.curves.val_loss for r in comparison.variants) else ""))
        draw_gap(gap, comparison)
        gap.set_title("Difference from the baseline" + (" (band: seed noise)" if comparison.seed_noise else ""))
        speed, memory = costs.subplots(1, 2, sharey=True, width_ratios=[3, 2])
        _draw_costs(speed, memory, comparison)
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=140)
    return file.getvalue()


def _draw_costs(speed: Axes, memory: Axes, comparison: Comparison) -> None:
    base = comparison.finished[0][1].tokens_per_second if comparison.finished else 0
    for row, result in enumerate(comparison.variants):
        if (figures := result.figures) is None:
            _label(speed, row, 0, result.status)
            continue
        low, high = (base * ratio for ratio in figures.speed_ratio_spread)
        ratio = "baseline" if result.name == comparison.baseline else f"{figures.speed_ratio:.2f}x"
        speed.barh(row, figures.tokens_per_second, 0.66, color=colour(comparison, result))
        speed.hlines(row, low, high, color=_INK, linewidth=1)
        _label(speed, row, high, f"{figures.tokens_per_second:,.0f}  {ratio}")
        if figures.peak_memory is not None:
            memory.barh(row, figures.peak_memory, 0.66, color=colour(comparison, result))
            _label(memory, row, figures.peak_memory, size(figures.peak_memory))
    names = [_shortened(result.name, _LONGEST_LABEL) for result in comparison.variants]
    speed.set_yticks(range(len(names)), names, color=_INK)
    speed.set_ylim(len(names) - 0.5, -0.5)
    for axes, title in ((speed, "Tokens per second"), (memory, "Peak memory")):
        axes.set(title=title, xticks=[], xlim=(0, 1.35 * axes.get_xlim()[1]))
        axes.spines["bottom"].set_visible(False)


def _label(axes: Axes, row: int, end: float, text: str) -> None:
    axes.annotate(text, (end, row), xytext=(5, 0), textcoords="offset points", va="center")


def _shortened(text: str, most: int) -> str:
    """Without its middle, since names that are paths or settings differ at their ends."""
    text = " ".join(printable(text).split())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) + 1 :]}"


@contextmanager
def _figure(width: float, height: float, margin: float) -> Iterator[Figure]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # A name in a script that the font lacks is drawn as boxes, and is whole in the page and the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield Figure((width, height), layout=ConstrainedLayoutEngine(w_pad=margin, h_pad=margin))
