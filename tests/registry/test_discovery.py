import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import losses, turnout
from turnout import UserError
from turnout.registry.discovery import Registry, import_file

HOOK = (
    "import turnout\n@turnout.hookimpl\ndef {hook}():\n    yield turnout.Component({name!r}, {summary!r}, {target!r})\n"
)
STANDARD = "turnout_plugins.blocks.standard:Standard"


def hook(name, hook="turnout_block", target=STANDARD, summary="A block"):
    return HOOK.format(hook=hook, name=name, target=target, summary=summary)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """The environment of a machine on which broken and clashing plugins are installed."""
    site = tmp_path_factory.mktemp("site")
    packages = {
        "raises": "raise ImportError('no such library')",
        "exits": "raise SystemExit(3)",
        "misspells": hook("lost", hook="turnout_blok"),
        "first": hook("twin", summary="[red]Markup[/red] and \x1b[2J"),
        "second": hook("twin"),
        "usurps": hook("optimized"),
    }
    for name, source in packages.items():
        (site / f"plugin_{name}.py").write_text(source)
        (metadata := site / f"package_{name}-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: package-{name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[turnout]\n{name} = plugin_{name}\n")
    return {"PYTHONPATH": str(site)}


def test_the_listing_names_each_package_at_fault_and_shows_summaries_as_text(troubled):
    listing = turnout("plugins", env=troubled).stdout
    assert "package-raises 1.0 is broken: ImportError: no such library" in listing
    assert "package-exits 1.0 is broken" in listing
    assert (
        "package-misspells 1.0 is broken: there is no hook called 'turnout_blok'. Did you mean 'turnout_block'?"
        in listing
    )
    assert all(name in listing for name in ("first/twin", "second/twin", "fused_crossentropy"))
    assert "[red]Markup[/red] and \\x1b[2J" in listing


def test_other_recipes_train_beside_broken_plugins_with_their_defaults_unchanged(troubled, recipe):
    output = turnout("train", recipe, "train.steps=1", env=troubled).stdout
    assert "package-raises" in output
    assert "name: turnout/optimized" in (recipe.parent / "run/recipe.yaml").read_text()


def test_a_name_offered_twice_is_an_error_that_offers_both(troubled, recipe):
    message = turnout("train", recipe, "block=twin", env=troubled, status=2).stderr
    assert "'first/twin' (from package-first 1.0) or 'second/twin' (from package-second 1.0)" in message


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "at least one hook"),
        ("def turnout_block(): return []", "mark turnout_block with @turnout.hookimpl"),
        ("import turnout\n@turnout.hookimpl\ndef turnout_block(): yield 'name'", "must yield turnout.Component"),
        ("import turnout\n@turnout.hookimpl\ndef turnout_block(): raise ValueError('oops')", "ValueError: oops"),
        (hook("mine", target="absent_module:Block"), "cannot be loaded: ModuleNotFoundError"),
        (hook("mine", target="builtins:dict"), "must derive from turnout.api.BlockBuilder"),
        (hook("mine", target="turnout.api:BlockBuilder"), "must implement build"),
    ],
)
def test_a_faulty_plugin_is_told_what_is_wrong(tmp_path, source, message):
    (tmp_path / "faulty.py").write_text(source)
    with pytest.raises(UserError, match=message):
        Registry().with_module(str(tmp_path / "faulty.py")).find("block", "mine").load()


def test_a_plugin_file_does_not_replace_a_module_of_the_same_name(tmp_path):
    (tmp_path / "colorsys.py").write_text(hook("mine"))
    assert Registry().with_module(str(tmp_path / "colorsys.py")).find("block", "MINE").qualified_name == "colorsys/mine"
    assert hasattr(__import__("colorsys"), "rgb_to_hsv")


def test_a_separately_installed_package_adds_a_block(tmp_path, recipe):
    example = Path(__file__).parents[2] / "examples/turnout-sandwich"
    install = [
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        example,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    overrides = ["block=sandwich", "block.gain=0.2", "train.steps=20"]
    output = turnout("train", recipe, *overrides, env={"PYTHONPATH": str(tmp_path / "site")}).stdout
    assert re.search(r"sandwich: .*gain 0\.2", output)
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 1


def test_a_plugin_file_runs_again_only_once_it_is_edited(tmp_path):
    (file := tmp_path / "edited.py").write_text(hook("one"))
    first = import_file(file)
    assert import_file(file) is first
    written = file.stat()
    file.write_text(hook("two"))
    os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert [offer.component.name for offer in Registry().with_module(str(file)).offers] == ["two"]
    assert import_file(file).__name__ == first.__name__
