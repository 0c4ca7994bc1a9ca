import json
import re
import shlex
from pathlib import Path

import pytest

from docs.generate import pages
from tests.support.commands import read_metrics, turnout, write_corpus

ROOT = Path(__file__).parents[2]


def test_the_reference_pages_match_the_code():
    assert [path.name for path, text in pages().items() if path.read_text(encoding="utf-8") != text] == [], "make docs"


def run_page(page, folder):
    """Save the files that a page gives, and run its commands."""
    for name, source in re.findall(r"as `(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (folder / name).write_text(source)
    for script in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        for line in script.replace("\\\n", " ").splitlines():
            turnout(*shlex.split(line)[1:], cwd=folder)


def test_the_plugin_tutorial_runs(tmp_path):
    run_page((ROOT / "docs/plugins.md").read_text(), tmp_path)
    assert read_metrics(tmp_path / "runs/watched")[-1]["largest_weight"] > 0
    rates = [line["lr"] for line in read_metrics(tmp_path / "runs/quickstart")]
    assert rates[11] / rates[9] == pytest.approx((10 / 12) ** 0.5)
    gated = read_metrics(tmp_path / "runs/mine")
    assert len(gated) == 4 and gated[0]["gate_loss"] == pytest.approx(gated[0]["open_gates"] / 100)
    assert json.loads((tmp_path / "granite-model/config.json").read_text())["residual_multiplier"] == 0.25
    assert (tmp_path / "parallel/pyproject.toml").exists()


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_study_runs(tmp_path):
    page = (ROOT / "docs/experiments.md").read_text()
    for long, short in {"300": "6", "200}": "4}", "100": "2", "every: 20": "every: 2", "20000": "999"}.items():
        page = page.replace(f"000{long}", f"{short:0>6}").replace(long, short)
    write_corpus(tmp_path / "prose.txt")
    (tmp_path / "code.txt").write_text(Path(json.decoder.__file__).read_text())
    run_page(page, tmp_path)
    report = json.loads((tmp_path / "runs/study/report.json").read_text())
    assert [variant["name"] for variant in report["variants"]] == ["trunk", "same-mix", "more-code", "longer"]
    same, other = (read_metrics(tmp_path / "runs" / name)[-1] for name in ("same-mix", "more-code"))
    assert (same["step"], same["lr"]) == (6, 0) and other["val_loss/code"] < same["val_loss/code"]
    assert [line["step"] for line in read_metrics(tmp_path / "runs/longer")][-2:] == [3, 4]
