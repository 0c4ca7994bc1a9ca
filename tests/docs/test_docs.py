import json
import re
import shlex
from pathlib import Path

import pytest

from docs.generate import pages
from tests.support.commands import read_metrics, turnout

ROOT = Path(__file__).parents[2]


def test_the_reference_pages_match_the_code():
    assert [path.name for path, text in pages().items() if path.read_text(encoding="utf-8") != text] == [], "make docs"


def test_the_plugin_tutorial_runs(tmp_path):
    page = (ROOT / "docs/plugins.md").read_text()
    for name, source in re.findall(r"as `(\S+)`:\n\n```python\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(source)
    for script in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        for line in script.replace("\\\n", " ").splitlines():
            turnout(*shlex.split(line)[1:], cwd=tmp_path)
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
