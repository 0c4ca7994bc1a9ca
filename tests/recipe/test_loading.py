import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from turnout import UserError
from turnout.recipe.merging import built_in_recipes
from turnout.recipe.recipe import load_recipe


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text, *overrides, name="mine.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(name, overrides)


def error_of(text, *overrides):
    with pytest.raises(UserError) as caught:
        load(text, *overrides)
    return str(caught.value)


def test_an_empty_recipe_has_the_default_components_and_its_own_run_folder():
    recipe = load("")
    assert [recipe.block.name, recipe.precision.name, recipe.loss.name] == [
        "optimized",
        "default",
        "fused_crossentropy",
    ]
    assert recipe.settings.run_dir == Path("runs/mine").resolve()


@pytest.mark.parametrize("name", built_in_recipes())
def test_built_in_recipes_load(name):
    assert load_recipe(name).settings.run_dir.name == name


def test_a_file_overrides_what_it_extends_and_overrides_come_last():
    load("seed: 1\nmodel: {n_layers: 3, n_heads: 2}", name="common/parent.yaml")
    settings = load("extends: common/parent.yaml\nseed: 2\nmodel: {n_layers: 5}", "seed=3").settings
    assert (settings.seed, settings.model.n_layers, settings.model.n_heads) == (3, 5, 2)


def test_paths_are_relative_to_the_file_that_gives_them_or_to_the_working_folder():
    load("data: {train: a.txt}", name="common/parent.yaml")
    settings = load("extends: ../common/parent.yaml\nrun_dir: out", "data.val=b.txt", name="own/child.yaml").settings
    paths = settings.data.train[0].path, settings.run_dir, settings.data.val[0].path
    assert paths == tuple(Path(path).resolve() for path in ("common/a.txt", "own/out", "b.txt"))


def test_a_new_component_keeps_the_inherited_options_that_it_has():
    recipe = load("precision: {name: custom, dtype: bf16, param_dtype: bf16}", "precision=PURE")
    assert recipe.precision.to_dict() == {"name": "turnout/pure", "dtype": "bf16", "matmul": None}


@pytest.mark.parametrize(
    "overrides", [("precision.param_dtype=bf16", "precision=pure"), ("precision=pure", "precision.param_dtype=bf16")]
)
def test_an_option_given_beside_a_new_name_is_never_dropped(overrides):
    assert "precision.param_dtype: unknown key" in error_of("precision: custom", *overrides)


def test_naming_the_same_component_again_does_not_hide_a_typo():
    assert "optimizer.rl: unknown key" in error_of("optimizer: {name: adamw, rl: 1}", "optimizer=AdamW")


def test_validation_files_replace_an_inherited_fraction():
    assert load("extends: shakespeare", "data.val=v.txt").settings.data.val_fraction is None


@pytest.mark.parametrize("number", ["1e-4", "1E-4", "1.0e-4", ".0001", "'1e-4'"])
def test_an_exponent_is_a_number_in_a_file_in_an_override_and_in_a_plugins_options(number):
    Path("plugin.py").write_text(
        "from typing import Any\nimport turnout, turnout.api\n"
        "class Flat(turnout.api.Schedule):\n    rate: float = 0\n    def factor(self, step, steps): return self.rate\n"
        "@turnout.hookimpl\ndef turnout_schedule(): yield turnout.Component('flat', '', Flat)\n"
    )
    text = f"plugins: [plugin.py]\noptimizer: {{lr: {number}}}\nschedule: {{name: flat, rate: {number}}}"
    recipe = load(text, f"optimizer.eps={number}")
    assert recipe.optimizer.options.lr == recipe.optimizer.options.eps == recipe.schedule.options.rate == 1e-4


@pytest.mark.parametrize(
    ("typed", "name"), [("2024", "2024"), ("1e-4", "1e-4"), ("a #1: b", "a #1: b"), ("é t", "é t")]
)
def test_a_folder_may_have_any_name(typed, name):
    assert load("", f"run_dir={typed}").settings.run_dir.name == name


CLEAN = "# café\nseed: 5\nmodel:\n  norm: rmsnorm\n  bias: false\ntrain:\n  steps: 1000\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n").rstrip(),
        "---\n" + CLEAN + "...\n",
        CLEAN.replace("false", "False").replace("rmsnorm", "RMSNorm"),
        CLEAN.replace("false", "no"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1000", "1e3"),
        CLEAN + "eval:\n  # every: 10\n",
    ],
)
def test_a_file_as_people_save_it_means_the_same(saved):
    assert load(saved).settings == load(CLEAN).settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer:\n  weigth_decay: 0", ":2: optimizer.weigth_decay: unknown key. Did you mean 'weight_decay'?"),
        ("seed: 1\nlr: 1e-4", "mine.yaml:2: lr: unknown key. Did you mean 'optimizer.lr'?"),
        ("modle: {n_layers: 2}", "mine.yaml:1: modle: unknown key. Did you mean 'model'?"),
        ("train.steps: 5", "indent each key"),
        ("train:\n  steps: 5\n  steps: 6", "mine.yaml:3: train.steps: duplicate key, first set at mine.yaml:2"),
        ("block: optimised", "mine.yaml:1: block: There is no block called 'optimised'. Did you mean 'optimized'?"),
        ("block: [a, b]", "write a component's name"),
        ("train: {steps: many}", "train.steps: expected a valid integer, not 'many'"),
        ("train: {steps: true}", "train.steps: expected a number"),
        ("train: {micro_batch: 0}", "train.micro_batch: expected greater than 0 or 'auto'"),
        ("train: 5", "train: expected a mapping"),
        ("model: {d_model: 1e12}", "model.d_model: expected less than or equal to"),
        ("optimizer: {lr: nan}", "optimizer.lr: expected a finite number"),
        ("model:\n\tn_layers: 2", "mine.yaml:2: not valid YAML"),
        ("- a", "a recipe is a mapping"),
        ("seed: 1\n---\nseed: 2", "expected a single document"),
        ("seed: !!python/object/apply:os.getpid []", "no YAML tags"),
        ("extends: mine.yaml", "a cycle: mine.yaml -> mine.yaml"),
        ("extends: quickstrat", "Did you mean 'quickstart'?"),
        ("plugins: [absent.py]", "absent.py does not exist"),
        ("# café".encode("cp1252"), "Save it as UTF-8"),
        ("seed: " + "[" * 5000, "nested 32 deep"),
        ("a: &a [*a]", "nested 32 deep"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "20,000 values"),
        ("#" * 300_000, "over 256 KiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_mistake_is_named_with_its_place(text, message):
    assert message in error_of(text)


def test_a_mistake_in_an_override_names_the_override():
    assert "override 'train.stpes=5': train.stpes: unknown key. Did you mean 'steps'?" in error_of("", "train.stpes=5")
    assert "dotted.key=value" in error_of("", "train.steps")


KEYS = [
    "seed",
    "run_dir",
    "model",
    "data",
    "train",
    "val",
    "path",
    "block",
    "name",
    "logger",
    "mixin",
    "optimizer",
    "betas",
]
VALUES = st.text("[]{}:,&*!'\"-.~ \n\0\\01aeé", max_size=12) | st.sampled_from(["null", "auto", "[]", "{}", "9" * 200])


@given(st.lists(st.tuples(st.lists(st.sampled_from(KEYS), min_size=1, max_size=3), VALUES), min_size=1, max_size=3))
def test_any_overrides_give_a_recipe_or_an_error_that_says_where(overrides):
    try:
        recipe = load_recipe("quickstart", [f"{'.'.join(keys)}={value}" for keys, value in overrides])
        assert recipe.mixin(auto="fp32").name == "fp32"
    except UserError as error:
        assert "override '" in str(error) or ".yaml:" in str(error)


@pytest.mark.parametrize("text", ["seed:\xa03\ndevice: cpu", "model:\n\xa0\xa0n_layers: 2", "run_dir: runs/a\xa0"])
def test_a_pasted_no_break_space_is_named_unless_it_is_quoted(tmp_path, text):
    path = tmp_path / "pasted.yaml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=r"pasted\.yaml:\d: .*no-break space"):
        load_recipe(path)
    path.write_text('run_dir: "a\xa0b"  # c\xa0d', encoding="utf-8")
    assert load_recipe(path).settings.run_dir.name == "a\xa0b"


def test_merge_keys_give_what_pyyaml_makes_of_them():
    text = """
    eval: &often {every: 7}
    checkpoint: {keep: 3, <<: *often}
    train:
      global_batch: 4
      <<: [{steps: 3, global_batch: 8}, {steps: 9, <<: {clip: 0.5}}]
    """
    assert load(text).to_dict() == load(json.dumps(yaml.safe_load(text))).to_dict()


@pytest.mark.parametrize(
    ("text", "words"),
    [("train: {<<: 3}", "takes a mapping"), ("train: &a {<<: *a}", "nested"), ("train: {'<<': {}}", "unknown key")],
)
def test_a_merge_key_that_merges_nothing_is_an_error(text, words):
    with pytest.raises(UserError, match=words):
        load(text)
