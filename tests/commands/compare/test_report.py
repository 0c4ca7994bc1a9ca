"""The figures and files, from run folders whose numbers are known."""

import json
import math
import shutil
import statistics
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests.support.commands import write_recipe
from turnout import UserError, compare_runs, train
from turnout.commands.compare.analysis import analyse
from turnout.commands.compare.comparison import Result
from turnout.commands.compare.runs import Run
from turnout.commands.compare.table import print_table

STEP_TOKENS = 12 * 16


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return train(write_recipe(tmp_path_factory.mktemp("template")), quiet=True).run_dir


@pytest.fixture
def folder(template, tmp_path):
    """A real run's folder, with these metrics in place of its own."""

    def make(name, losses, seconds=None, val_loss=None):
        shutil.copytree(template, tmp_path / name, ignore=shutil.ignore_patterns("checkpoints"))
        pairs = enumerate(zip(losses, seconds or [0.1] * len(losses), strict=True), start=1)
        lines = [{"step": n, "loss": loss, "step_seconds": time, "skipped": loss is None} for n, (loss, time) in pairs]
        lines[-1] |= {"val_loss": val_loss} if val_loss else {}
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return tmp_path / name

    return make


def analysed(**variants):
    return analyse("", [(Result(k, {}, "finished", None, []), [*map(Run.read, v)]) for k, v in variants.items()])


def test_speed_leaves_out_warm_up_and_the_gap_is_the_largest_at_any_step(folder):
    base = folder("base", [3.0] * 50, [5.1] + [0.1] * 49)
    other = folder("other", [3.0] * 20 + [2.5, None] + [3.1] * 28, [20.05, 1.05] + [0.05] * 48, val_loss=3.3)
    comparison = analysed(base=[base], other=[other])
    first, second = (result.figures for result in comparison.variants)
    assert (first.tokens_per_second, first.warm_up_seconds) == pytest.approx((STEP_TOKENS / 0.1, 5))
    assert (second.speed_ratio, *second.speed_ratio_spread, second.warm_up_seconds) == pytest.approx((2, 2, 2, 21))
    assert (second.loss, second.val_loss, second.max_loss_gap, second.skipped_steps) == (3.1, 3.3, 0.5, 1)
    assert second.mfu == pytest.approx(2 * first.mfu)
    assert any("measured matrix rate" in note for note in comparison.notes)


def test_the_spread_shows_a_machine_that_changed_its_pace(folder):
    moody = folder("moody", [3.0] * 110, [0.1] * 70 + [0.2] * 40)
    figures = analysed(base=[folder("base", [3.0] * 110)], moody=[moody]).variants[1].figures
    assert (figures.speed_ratio, *figures.speed_ratio_spread) == pytest.approx((1, 0.5, 1))


@pytest.mark.parametrize(("shift", "inside"), [(0.15, True), (-0.25, False)])
def test_a_gap_is_judged_against_the_noise_between_seeds(folder, shift, inside):
    finals = [2.0, 2.1, 2.2]
    base = [folder(f"a{value}", [3.0], val_loss=value) for value in finals]
    other = [folder(f"b{value}", [3.0], val_loss=value + shift) for value in finals]
    noise = analysed(base=base, other=other).variants[1].figures.noise
    assert (noise.gap, noise.noise) == pytest.approx((shift, 2 * statistics.stdev(finals)))
    assert (noise.metric, noise.inside) == ("val_loss", inside)


def test_a_long_run_is_drawn_with_few_points_that_keep_its_spike(folder):
    losses = [3 + math.sin(step) for step in range(20_000)]
    spiked = [loss - 2 * (step == 12_345) for step, loss in enumerate(losses)]
    curves = analysed(base=[folder("base", losses)], spiked=[folder("spiked", spiked)]).variants[1].curves
    assert len(curves.loss) <= 400 and min(value for _, value in curves.gap) == pytest.approx(-2)


def test_runs_that_are_not_alike_are_said_to_be_so(folder):
    base, other = folder("base", [3.0] * 8), folder("other", [3.0] * 5)
    (other / "recipe.yaml").write_text((other / "recipe.yaml").read_text().replace("seed: 17", "seed: 18"))
    comparison = analysed(base=[base], other=[other])
    assert comparison.differences == {"seed": {"base": "17", "other": "18"}}
    assert all(text in " ".join(comparison.notes) for text in ("differ in seed", "different steps", "step 5 of 8"))


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_a_name_stays_text(folder, tmp_path, capsys):
    name = r"<img src=x> [red] *a* | $\bad{ 線"
    comparison = compare_runs(folder("base", [3.0, 2.0]), folder(name, [3.0, None]), out=tmp_path / "out", quiet=True)
    html = Page((tmp_path / "out/report.html").read_text())
    assert name in html.text and html.tags.count("svg") == 6 and not {"img", "script", "link"} & {*html.tags}
    assert all(link.startswith("#") for link in html.links)
    table = Page(MarkdownIt().enable("table").render((tmp_path / "out/report.md").read_text()))
    assert name in table.text and table.tags.count("td") == 2 * table.tags.count("th")
    assert (tmp_path / "out/report.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "out/report.json").read_text())["variants"][1]["figures"]["loss"] is None
    print_table(comparison)
    assert name in capsys.readouterr().out


def test_another_programs_report_is_not_overwritten(folder, tmp_path):
    (tmp_path / "report.md").write_text("my notes")
    with pytest.raises(UserError, match="did not write"):
        compare_runs(folder("a", [3.0]), folder("b", [3.0]), out=tmp_path)
    assert (tmp_path / "report.md").read_text() == "my notes"


@pytest.mark.parametrize(
    ("file", "text"), [("recipe.yaml", "seed: 1"), ("recipe.yaml", "{"), ("metrics.jsonl", ""), ("summary.json", "[]")]
)
def test_a_damaged_run_is_named(folder, tmp_path, file, text):
    (folder("damaged", [3.0]) / file).write_text(text)
    with pytest.raises(UserError, match=r"damaged.*finished run"):
        compare_runs(folder("whole", [3.0]), tmp_path / "damaged", out=tmp_path / "out")
