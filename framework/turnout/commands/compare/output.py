"""The folder of a comparison, and the four files of its report."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import jinja2

from turnout.base.errors import RunError, UserError
from turnout.base.locks import exclusive
from turnout.base.storage import replace_text, replacing
from turnout.base.terminal import printable
from turnout.base.units import size
from turnout.commands.compare import charts, table
from turnout.commands.compare.comparison import AUTHOR, Comparison

REPORTS = ("report.html", "report.md", "report.png", "report.json")
"""The last one marks the others as ours, so it is written first and removed last."""


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Hold the folder, emptied of an earlier report, which an interrupted comparison would otherwise leave there."""
    if (present := [name for name in REPORTS if (out / name).exists()]) and not _is_ours(out / REPORTS[-1]):
        raise UserError(f"--out: {out} has a {present[0]} that Turnout did not write. Choose another folder.")
    with ExitStack() as held:
        try:
            out.mkdir(parents=True, exist_ok=True)
            held.enter_context(exclusive(out / ".compare.lock", 0))
        except TimeoutError:
            raise UserError(f"--out: another comparison is running in {out}. Wait for it, or choose another.") from None
        except OSError as error:
            raise UserError(f"--out: cannot write to {out}: {error.strerror}. Choose another folder.") from error
        for name in REPORTS:
            (out / name).unlink(missing_ok=True)
        yield


def _is_ours(path: Path) -> bool:
    try:
        return bool(json.loads(path.read_bytes())["written_by"] == AUTHOR)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def write_report(comparison: Comparison, out: Path) -> None:
    try:
        replace_text(out / "report.json", comparison.to_json())
        replace_text(out / "report.md", table.markdown(comparison))
        replace_text(out / "report.html", page(comparison))
        with replacing(out / "report.png") as draft:
            draft.write_bytes(charts.png(comparison))
    except OSError as error:
        raise RunError(f"Could not write the report in {out}: {error}. The runs are kept.") from error


def page(comparison: Comparison) -> str:
    """One HTML file that runs no script and fetches nothing."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    columns = table.columns(comparison)
    text = environment.get_template("page.html").render(
        comparison=comparison,
        columns=columns,
        cells=partial(table.cells, comparison, shown=columns),
        legend=table.legend(comparison),
        colour=partial(charts.colour, comparison),
        dashes=partial(charts.dashes, comparison),
        loss_chart=partial(charts.svg, charts.draw_loss, comparison),
        set_chart=partial(charts.svg, charts.draw_set, comparison),
        parameters_chart=charts.svg(charts.draw_parameters, comparison),
        gap_chart=charts.svg(charts.draw_gap, comparison),
        size=size,
    )
    return printable(text)
