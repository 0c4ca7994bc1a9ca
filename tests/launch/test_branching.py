"""A branch goes on from its parent as a run of its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.launch.test_resume import contents, final_tensors
from tests.support.commands import read_metrics, write_corpus, write_recipe
from turnout import UserError, check, evaluate, train
from turnout.checkpoints.format import FORMAT, State

FIXTURES = Path(__file__).parents[1] / "fixtures"
AT_4 = "branch_from=run/checkpoints/step-000004"
MIXED = "data.train=[{path: corpus.txt, weight: 2}, {path: other.txt, weight: 1}]"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A parent of 8 steps, with a milestone at step 4. Its learning rate and its mix are not in its recipe's file."""
    folder = tmp_path_factory.mktemp("parent")
    write_corpus(folder / "other.txt", seed=1)
    recipe = write_recipe(folder, model={"dropout": 0.1}, data={"val_fraction": 0.1}, eval={"every": 2})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(recipe, MIXED, "checkpoint.keep_every=4", "optimizer.weight_decay=0.3", quiet=True)
    return folder


@pytest.fixture
def parent(trained, tmp_path, monkeypatch):
    """A copy of it, as `run` in the working folder."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


def branch(*overrides, run_dir="branch"):
    return train("small.yaml", AT_4, MIXED, f"run_dir={run_dir}", *overrides).run_dir


def state_of(run):
    return State.read(max((run / "checkpoints").iterdir()))


def test_with_nothing_changed_it_is_the_parent_bit_for_bit_under_an_identity_of_its_own(parent):
    before = contents(parent)
    run = train("base", AT_4, "run_dir=branch", "device=cpu").run_dir
    assert read_metrics(run) == read_metrics(parent)[4:]
    torch.testing.assert_close(final_tensors(run), final_tensors(parent), rtol=0, atol=0)
    assert contents(parent) == before
    recorded = yaml.safe_load((run / "recipe.yaml").read_text())["resolved"]["parent"]
    assert (recorded["step"], recorded["tokens"], recorded["run_id"]) == (4, 4 * 12 * 16, state_of(parent).run_id)
    assert state_of(run).run_id != recorded["run_id"]
    assert state_of(run).progress.flops == state_of(parent).progress.flops


@pytest.mark.parametrize(
    "changes",
    [
        ("train.global_batch=5", "model.dropout=0.2", "data.train=[other.txt, corpus.txt]"),
        ("model.seq_len=40", "schedule=constant", "train.tokens=2.5e3"),
    ],
)
def test_a_changed_branch_resumes_and_branches_again_on_one_curve_without_its_parent(parent, changes):
    whole = read_metrics(branch(*changes, run_dir="whole"))
    branch(*changes, "train.stop_at=6")
    shutil.rmtree(parent)
    again = train("base", "branch_from=branch", "run_dir=again", "device=cpu").run_dir
    assert read_metrics(again) == whole[2:] != []
    assert read_metrics(branch(*changes)) == whole
    assert train("branch/recipe.yaml").speed is None


def test_tokens_count_on_from_the_parent_up_to_the_budget(parent):
    lines = read_metrics(branch("train.global_batch=5", "train.tokens=1e3"))
    assert [(line["step"], line["tokens"]) for line in lines] == [(5, 848), (6, 928), (7, 1008)]
    assert check("small.yaml", AT_4, "train.global_batch=5", "train.tokens=1e3").tokens == 1008


def test_annealing_falls_from_the_parents_rate_also_through_a_resume_and_a_branch(parent):
    at_branch = read_metrics(parent)[3]["lr"]
    branch("schedule=anneal", "train.steps=8", "train.stop_at=6")
    again = train("base", "branch_from=branch", "run_dir=again", "device=cpu").run_dir
    lines = read_metrics(branch("schedule=anneal"))
    assert [line["lr"] for line in lines] == pytest.approx([at_branch * left for left in (0.75, 0.5, 0.25, 0)])
    assert read_metrics(again) == lines[2:]


def test_learned_positions_and_their_optimizer_state_repeat_in_a_longer_context(parent):
    stored = load_file(parent / "checkpoints/step-000004/rank-00000.safetensors")["positions.weight"]
    frozen = branch("model.seq_len=40", "schedule=anneal", "train.steps=5")
    assert torch.equal(final_tensors(frozen)["positions.weight"], stored.repeat(3, 1)[:40])
    assert evaluate(frozen).seq_len == 40


def test_rotary_settings_may_change(recipe, capsys):
    run = train(recipe, "model.positions=rope", "train.stop_at=2").run_dir
    longer = "model.seq_len=32", "model.rope_theta=5e4", "model.rope_scaling={type: linear, factor: 2}"
    shape = state_of(train(recipe, f"branch_from={run}", f"run_dir={run}-long", *longer).run_dir).shape
    assert (shape.seq_len, shape.positions, shape.rope_theta, shape.rope_scaling.factor) == (32, "rope", 5e4, 2)
    assert "were already seen in this epoch" in capsys.readouterr().out


def test_a_branch_of_a_run_with_an_adapter_keeps_its_base(parent):
    tuned = "model.init_from=run", "adapter=lora", "checkpoint.keep_every=4", "run_dir=tuned"
    lines = read_metrics(train("small.yaml", *tuned).run_dir)
    at_4 = "branch_from=tuned/checkpoints/step-000004"
    assert read_metrics(train("small.yaml", at_4, "run_dir=same").run_dir) == lines[4:]
    train("small.yaml", at_4, "run_dir=longer", "model.seq_len=24", "train.stop_at=6")
    shutil.rmtree("tuned")
    assert train("small.yaml", at_4, "run_dir=longer", "model.seq_len=24").finished


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=1", r"(?s)branch_from.*seed: 17 -> 1"),
        ("optimizer=muon", "optimizer: adamw -> muon"),
        ("data.shuffle=false", "data.shuffle"),
        ("model.n_layers=3", "the recipe says 3, but .*step-000004 has 2"),
        ("train.steps=4", "the branch point is at step 4"),
        ("data.val_fraction=0.5", "the parent trained on tokens of"),
        ("branch_from=run/checkpoints/step-000005", "has the steps 4, 8"),
        ("run_dir=run/inside", "in the parent's folder"),
        ("run_dir=run", "holds a run that is no branch"),
    ],
)
def test_what_a_branch_cannot_be_is_refused_and_nothing_is_written(parent, change, message):
    before = contents(parent.parent)
    with pytest.raises(UserError, match=message):
        branch(change)
    assert contents(parent.parent) == before


def test_a_branch_resumes_only_as_the_branch_that_it_is(parent):
    branch("train.stop_at=5")
    for other in ("branch_from=null", "branch_from=run/checkpoints/step-000008"):
        with pytest.raises(UserError, match="holds a branch from"):
            branch(other)
    with pytest.raises(UserError, match=r"(?s)global_batch: 12 -> 6.*branch_from"):
        branch("train.global_batch=6")
    parent.rename("moved")
    assert len(read_metrics(branch("branch_from=moved/checkpoints/step-000004"))) == 4


def test_what_the_parent_trained_on_is_no_validation_data_for_the_branch(parent):
    run = branch("data.train=corpus.txt")
    with pytest.raises(UserError, match="trained on the tokens of"):
        evaluate(run, "data.val=other.txt")


def test_a_line_torn_after_a_branchs_checkpoint_is_replaced(parent):
    run = branch("train.stop_at=6")
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 7})[:5] + "\0\n")
    assert read_metrics(branch()) == read_metrics(parent)[4:]


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_checkpoint_of_each_format_branches_to_the_result_that_its_own_version_gave(tmp_path, version):
    shutil.copytree(FIXTURES / f"run-v{version}", tmp_path, dirs_exist_ok=True)
    run = train(tmp_path / "tiny.yaml", f"branch_from={tmp_path / 'run'}", f"run_dir={tmp_path / 'branch'}").run_dir
    assert [line["loss"] for line in read_metrics(run)] == pytest.approx([4.251998, 3.849084, 3.655451], rel=1e-4)
