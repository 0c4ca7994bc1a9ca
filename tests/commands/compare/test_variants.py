import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnout import UserError
from turnout.commands.compare.runner import run_trial
from turnout.commands.compare.trials import plan_trials
from turnout.commands.compare.variants import grid
from turnout.recipe.merging import built_in_recipes
from turnout.recipe.recipe import load_recipe

PLUGIN = """
from turnout import Component, hookimpl
from turnout.api import Schedule

class Flat(Schedule):
    def factor(self, step, steps):
        return 1.0

@hookimpl
def turnout_schedule():
    yield Component("flat", "No schedule", Flat)
"""


def test_the_grid_is_every_combination_and_a_number_keeps_its_key():
    variants = grid(["block=standard, optimized", "nproc+mesh.cp=1,2"], nproc=4)
    assert [(variant.name, variant.overrides, variant.nproc) for variant in variants] == [
        ("standard, nproc+mesh.cp=1", ["block=standard", "mesh.cp=1"], 1),
        ("standard, nproc+mesh.cp=2", ["block=standard", "mesh.cp=2"], 2),
        ("optimized, nproc+mesh.cp=1", ["block=optimized", "mesh.cp=1"], 1),
        ("optimized, nproc+mesh.cp=2", ["block=optimized", "mesh.cp=2"], 2),
    ]


VALUES = ["pure", "1e-3", "[0.9, 0.95]", "{name: muon, betas: [0.8, 0.9]}", '"a,b.txt"', "it's.txt", "a=b", "ü"]


@given(st.lists(st.sampled_from(VALUES), min_size=1, unique=True))
def test_values_are_cut_only_at_commas_between_them(values):
    assert [variant.settings["key"] for variant in grid([f"key={','.join(values)}"], 1)] == values


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["block"], "KEY=A,B"),
        (["block=standard,"], "KEY=A,B"),
        (["block=standard,standard"], "listed twice"),
        (["seed=1,2", "seed=3,4"], "varied twice"),
        (["run_dir=a,b"], "cannot be varied"),
        (["nproc=0,1"], "whole number"),
        (["nodes=2:x"], "whole number"),
        (["nodes=1,1000"], "at most 256"),
        ([f"key{n}=a,b" for n in range(40)], "Vary less"),
    ],
)
def test_a_mistake_in_vary_is_named(vary, message):
    with pytest.raises(UserError, match=message):
        grid(vary, 1)


def test_whatever_could_change_a_result_gives_a_trial_another_folder(recipe):
    plugin, held_out = recipe.parent / "flat.py", recipe.parent / "held_out.txt"
    plugin.write_text(PLUGIN)
    held_out.write_text("the train stops")
    shared = [f"plugins={plugin}", "schedule=flat", f"data.val={held_out}"]

    def folder(*overrides, nproc=1):
        (variant,) = grid(["block=standard"], nproc)
        return plan_trials(variant, load_recipe(recipe, [*shared, *overrides]), 1, Path("runs"))[0].folder

    folders = [folder(), folder("optimizer.lr=1e-4"), folder("train.steps=9"), folder(nproc=2)]
    assert folder("run_dir=elsewhere") == folders[0]
    for file in (plugin, held_out, recipe.parent / "corpus.txt"):
        file.write_text(file.read_text() + "# one more line\n")
        folders.append(folder())
    assert len(set(folders)) == len(folders)


def test_a_recipe_that_is_edited_during_a_comparison_trains_no_further_variant(recipe):
    (trial,) = plan_trials(grid([], 1)[0], load_recipe(recipe), 1, recipe.parent / "runs")
    recipe.write_text(recipe.read_text() + "seed: 5\n")
    with pytest.raises(UserError, match="changed while the comparison ran"):
        run_trial(trial, str(recipe), [])


@pytest.mark.parametrize(
    ("name", "refused"),
    [("precision", []), ("fp16", []), ("blocks", []), ("context", []), ("resume", ["orig, nodes=2:3"])],
)
def test_the_command_in_each_shipped_experiment_is_valid(name, refused):
    command = re.search(r"turnout compare (.*)", built_in_recipes()[f"experiment-{name}"].read_text())[1]
    recipe, *words = shlex.split(command)
    options = list(zip(words[::2], words[1::2], strict=True))
    variants = grid([value for option, value in options if option == "--vary"], int(dict(options).get("--nproc", 1)))
    found = []
    for variant in variants:
        try:
            plan_trials(variant, load_recipe(recipe, ["device=cpu", *variant.overrides]), 1, Path("runs"))
        except UserError:
            found.append(variant.name)
    assert recipe == f"experiment-{name}" and len(variants) > 1 and found == refused
