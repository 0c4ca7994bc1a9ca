import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import turnout
from tests.commands.blocks import OneHead
from tests.support.commands import losses, read_metrics
from turnout import UserError, train
from turnout.api import Callback, Schedule
from turnout.recipe.objects import as_text
from turnout.recipe.recipe import load_recipe
from turnout.registry.discovery import Registry
from turnout_plugins.optimizers.muon import Muon
from turnout_plugins.sources.text import Text

SCRIPT = """
import turnout
from turnout.api import Callback, Schedule
from sibling import FACTOR

class Flat(Schedule):
    def factor(self, step, steps):
        return FACTOR

class Double(Callback):
    def on_step(self, run):
        run.log({"double": 2 * run.step})

@turnout.hookimpl
def turnout_schedule():
    yield turnout.Component("flat", "", Flat)

if __name__ == "__main__":
    parts = {"plugins": "__main__", "schedule": "flat", "callbacks": [Double()]}
    turnout.train({"extends": "small.yaml", **parts}, nproc=2)
"""


def test_a_dict_with_objects_is_the_recipe_that_a_file_would_be(recipe, monkeypatch):
    monkeypatch.chdir(recipe.parent)
    expected = losses(train(recipe, "optimizer={name: muon, lr: 0.01}", "train.steps=3").run_dir)
    given = yaml.safe_load(recipe.read_text()) | {"optimizer": Muon(lr=0.01), "run_dir": Path("é [1]")}
    given["data"]["train"] = Text(path="corpus.txt")
    run = train(given, {"train.steps": np.int64(3)}).run_dir
    assert (run.name, losses(run)) == ("é [1]", expected)
    assert yaml.safe_load((run / "recipe.yaml").read_text())["plugins"] == []


@pytest.mark.parametrize("text", ["null", "1e3", "a: b, #c\n\td", "\xa0\x7f\x85😀", "'\"", " ", "{"])
def test_text_stays_as_it_was_given(text):
    samples = {"name": "samples", "prompts": [text]}
    for recipe in (
        load_recipe(*as_text({"callbacks": samples}, [])),
        load_recipe(*as_text("base", [{"callbacks": samples}])),
    ):
        assert recipe.callbacks[0].options.prompts == (text,)
    assert load_recipe(*as_text("base", [{"data.tokenizer": text}])).settings.data.tokenizer == text


def test_classes_that_no_hook_offers_train_resume_and_load_in_their_process(recipe):
    class Half(Schedule):
        def factor(self, step, steps):
            return 0.5

    parts = {"block": OneHead(width=4), "schedule": Half}
    train(recipe, parts, "train.stop_at=2")
    run = train(recipe, parts).run_dir
    assert {line["lr"] for line in read_metrics(run)} == {1.5e-3}
    assert turnout.load_model(run).module.blocks["0"].out.in_features == 4


def test_a_script_defines_plugins_for_its_ranks(recipe):
    (recipe.parent / "sibling.py").write_text("FACTOR = 0.25")
    (recipe.parent / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=recipe.parent, check=True, timeout=300)
    line = read_metrics(recipe.parent / "run")[-1]
    assert (line["lr"], line["double"]) == (0.75e-3, 16)


def test_what_another_process_cannot_import_is_explained(recipe, monkeypatch):
    (recipe.parent / "eager.py").write_text("import turnout\nturnout.train('quickstart')")
    monkeypatch.setenv("TURNOUT_CALLER", '{"main": null, "path": []}')
    for reference, message in (
        ("__main__:Mine", "Mine is defined in a notebook.*nproc=1"),
        ("some.module:make.<locals>.Mine", "Mine is defined inside a function"),
        (f"{recipe.parent / 'eager.py'}:Mine", "eager.py trains when it is imported.*__main__"),
        ("pathlib:Path", "derives from none of the contracts"),
    ):
        with pytest.raises(UserError, match=message):
            Registry.installed().with_module(reference)


def test_a_value_that_a_run_cannot_record_is_refused():
    class Holder(Callback):
        function: object

    endless = {}
    endless["model"] = endless
    for recipe, message in (
        ({"optimizer": {"lr": len}}, "optimizer.lr: a recipe cannot hold a builtin"),
        ({"callbacks": [Holder(function=len)]}, "callbacks.0: Holder has an option that a run cannot record"),
        ({"modle": {}}, "the recipe: modle: unknown key. Did you mean 'model'"),
        (endless, "nested 32 deep"),
    ):
        with pytest.raises(UserError, match=message):
            train(recipe)
