"""The charts of a comparison: SVG for the page, and one PNG for a pull request."""

import io
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, MaxNLocator, StrMethodFormatter

from turnout.base.terminal import printable
from turnout.base.units import rounded, scientific, size
from turnout.commands.compare.comparison import Comparison, Curves, Points, Result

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
AXES: dict[str, tuple[str, Callable[[float], str]]] = {
    "step": ("step", "{:,.0f}".format),
    "tokens": ("tokens", rounded),
    "flops": ("FLOPs", scientific),
    "seconds": ("training time in seconds", "{:,g}".format),
    "parameters": ("parameters", rounded),
}
"""What the loss is drawn against: each axis's label, and how its numbers are written."""


def colour(comparison: Comparison, result: Result) -> str:
    return _PALETTE[comparison.variants.index(result) % len(_PALETTE)]


def dashes(comparison: Comparison, result: Result) -> str:
    """What tells variants apart once the colours run out."""
    return _DASHES[comparison.variants.index(result) // len(_PALETTE) % len(_DASHES)]


def draw_loss(axes: Axes, comparison: Comparison, axis: str = "step") -> None:
    """Against one of `AXES`. A branch goes on from its parent's place on it."""
    count = len(comparison.finished)
    for curves in comparison.ancestors:
        axes.plot(*_along(axis, curves, curves.loss), color=_MUTED, alpha=0.6, linewidth=1)
    for order, (result, _) in enumerate(comparison.finished):
        # Each line is thinner than the one below it, so that equal curves all stay in sight.
        thickness = (count - 1 - order) / max(1, count - 1)
        line = partial(_line, axes, comparison, result, axis)
        if axis == "step":
            line("loss", result.curves.loss, linewidth=1.1 + 2.5 * thickness)
        else:
            line("loss", result.curves.loss, linewidth=1, alpha=0.55 if result.curves.val_loss else 1)
        line("val_loss", result.curves.val_loss, marker="o", markersize=4 + 4 * thickness, linewidth=0, zorder=3)
    _frame(axes, axis)
    if axis != "step":
        _zoom(axes, [points for r, _ in comparison.finished for points in (r.curves.loss, r.curves.val_loss)])


def draw_set(axes: Axes, comparison: Comparison, name: str) -> None:
    """One validation set's loss. A branch's line begins at its parent's last evaluation before it."""
    by_name = {result.name: result.curves for result in comparison.variants}
    for result, _ in comparison.finished:
        own, parent = result.curves.val_sets.get(name, []), by_name.get(result.parent or "", Curves())
        before = [point for point in parent.val_sets.get(name, []) if point[0] <= result.branch_step][-1:]
        _line(axes, comparison, result, "step", "set", before + own if own else [], marker="o", markersize=4)
    _frame(axes, "step")
    _zoom(axes, [result.curves.val_sets.get(name, []) for result in comparison.variants])


def draw_parameters(axes: Axes, comparison: Comparison) -> None:
    """Each variant's final loss, which is that of validation if all have one."""
    for result, figures in comparison.finished:
        loss = figures.val_loss if comparison.validated else figures.loss
        if figures.parameters and loss is not None:
            color, gid = colour(comparison, result), _gid("size", comparison, result)
            axes.plot([figures.parameters], [loss], marker="o", markersize=7, color=color, gid=gid)
    _frame(axes, "parameters")
    axes.set_xlim(right=1.1 * max((figures.parameters or 1 for _, figures in comparison.finished), default=1))


def draw_gap(axes: Axes, comparison: Comparison) -> None:
    if comparison.seed_noise:
        steps, noise = _along("step", Curves(), comparison.seed_noise)
        axes.fill_between(steps, [-value for value in noise], noise, color=_MUTED, alpha=0.15, linewidth=0)
    for result, _ in comparison.finished:
        _line(axes, comparison, result, "step", "gap", result.curves.gap, linewidth=1.2)
    _frame(axes, "step")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.3g}"))


def _line(
    axes: Axes, comparison: Comparison, result: Result, axis: str, kind: str, points: Points, **style: Any
) -> None:
    style |= {"marker": "o"} if len(points) == 1 else {}
    style |= {"color": colour(comparison, result), "linestyle": dashes(comparison, result)}
    axes.plot(*_along(axis, result.curves, points), gid=_gid(kind, comparison, result), **style)


def _gid(kind: str, comparison: Comparison, result: Result) -> str:
    """The page hides a variant by the end of this."""
    return f"{kind}-variant-{comparison.variants.index(result)}"


def _along(axis: str, curves: Curves, points: Points) -> tuple[list[float], list[float]]:
    """The points' places on an axis, and their values."""
    places = {step: float(step) for step, _ in points} if axis == "step" else dict(curves.spent[axis])
    known = [(places[step], value) for step, value in points if step in places]
    return [place for place, _ in known], [value for _, value in known]


def _frame(axes: Axes, axis: str) -> None:
    label, written = AXES[axis]
    axes.grid(axis="y")
    axes.set_xlabel(label)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=axis != "seconds", steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: written(value)))
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))


def _zoom(axes: Axes, curves: Sequence[Points]) -> None:
    """Leave out the top of the first fall, which would squeeze the ends of the curves together."""
    if late := [value for points in curves for step, value in points if step >= points[-1][0] / 8]:
        low, high = axes.dataLim.y0, max(late)
        if low < high:
            axes.set_ylim(low - (high - low) / 20, high + (high - low) / 10)


def svg(draw: Callable[..., None], comparison: Comparison, *arguments: str) -> str:
    """An `svg` element that takes its greys from the page. It has none of the user's text."""
    with _figure(5.4, 3.3, 0.04) as figure:
        draw(figure.subplots(), comparison, *arguments)
        file = io.StringIO()
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    text = file.getvalue()
    # Ids must differ between the charts of one page.
    text = re.sub(r'(id="|href="#|url\(#)', rf"\1c{zlib.crc32(repr((draw.__name__, arguments)).encode()):x}-", text)
    return text[text.index("<svg") :].replace(_MUTED, "var(--muted)").replace(_GRID, "var(--line)")


def png(comparison: Comparison) -> bytes:
    """Loss, gap, loss by budget, speed and memory. The names beside the bars are the legend for all."""
    bars = 0.3 * len(comparison.variants) + 0.3
    with _figure(10, 7.1 + bars, 0.14) as figure:
        heights = [0.75, 3.3, 2.6, bars + 0.45]
        heading, curves, budgets, costs = figure.subfigures(4, squeeze=False, height_ratios=heights).flat
        heading.text(0.014, 0.48, _shortened(comparison.title, 80), size=14, weight="bold")
        heading.text(0.014, 0.12, _shortened(comparison.description, 125), color=_MUTED)
        loss, gap = curves.subplots(1, 2)
        draw_loss(loss, comparison)
        loss.set_title("Loss" + (" (dots: validation)" if any(r.curves.val_loss for r in comparison.variants) else ""))
        draw_gap(gap, comparison)
        gap.set_title("Difference from the baseline" + (" (band: seed noise)" if comparison.seed_noise else ""))
        for axes, axis in zip(budgets.subplots(1, 3, sharey=True), ("tokens", "flops", "seconds"), strict=True):
            draw_loss(axes, comparison, axis)
            axes.locator_params("x", nbins=4)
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
