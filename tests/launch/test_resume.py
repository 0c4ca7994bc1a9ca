import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import losses, read_metrics, write_corpus, write_recipe
from turnout import UserError, train


def final_tensors(run_dir):
    return load_file(max((run_dir / "checkpoints").iterdir()) / "rank-00000.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "settings",
    [
        "model.dropout=0.1",
        "optimizer=muon model.norm=rmsnorm model.mlp=swiglu model.positions=rope model.tie_embeddings=false",
        "precision.dtype=fp16 mixin.growth_interval=4",
        "precision.dtype=fp16 mixin.initial_scale=2097152",
        *(f"precision={policy} precision.dtype=bf16" for policy in ("full", "default", "pure")),
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one_bit_for_bit(recipe, settings):
    whole = train(recipe, *settings.split(), f"run_dir={recipe.parent / 'whole'}").run_dir
    assert not train(recipe, *settings.split(), "train.stop_at=3").finished
    resumed = train(recipe, *settings.split()).run_dir
    assert read_metrics(resumed) == read_metrics(whole)
    torch.testing.assert_close(final_tensors(resumed), final_tensors(whole), rtol=0, atol=0)


def test_ten_shuffled_samples_resume_in_their_second_epoch(tmp_path):
    recipe = write_recipe(tmp_path, train={"global_batch": 2, "steps": 14})
    (tmp_path / "corpus.txt").write_text((tmp_path / "corpus.txt").read_text()[: 10 * 16 + 1])
    train(recipe, "train.stop_at=7")
    assert losses(train(recipe).run_dir) == losses(train(recipe, f"run_dir={tmp_path / 'whole'}").run_dir)


def test_another_block_and_micro_batch_continue_the_curve_and_are_shown(recipe, capsys):
    whole = train(recipe, "model.dropout=0.1", f"run_dir={recipe.parent / 'whole'}").run_dir
    train(recipe, "model.dropout=0.1", "train.stop_at=4")
    resumed = train(recipe, "model.dropout=0.1", "block=standard", "train.micro_batch=5").run_dir
    assert losses(resumed) == pytest.approx(losses(whole), rel=1e-5)
    output = capsys.readouterr().out
    assert "Changed block.name: turnout/optimized -> turnout/standard" in output
    assert "Changed train.micro_batch: 12 -> 5" in output


def test_a_new_rate_and_precision_are_applied(recipe):
    train(recipe, "schedule=constant", "train.stop_at=4")
    last = read_metrics(train(recipe, "schedule=constant", "optimizer.lr=1e-5", "precision.dtype=fp16").run_dir)[-1]
    assert (last["lr"], last["loss_scale"]) == (1e-5, 65536)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("seed=1", "seed: 17 -> 1"),
        ("model.n_layers=3", "model.n_layers: 2 -> 3"),
        ("train.global_batch=6", "train.global_batch: 12 -> 6"),
        ("data.shuffle=false", "data.shuffle: True -> False"),
        ("data.val_fraction=0.2", "data.train: its content differs"),
        ("data.train=other.txt", "data.train: its content differs"),
        ("optimizer=muon", "optimizer: adamw -> muon"),
        ("partitioner.num_canonical_nodes=2", "num_canonical_nodes"),
    ],
)
def test_what_would_make_another_run_is_refused_and_nothing_is_touched(recipe, monkeypatch, change, difference):
    monkeypatch.chdir(recipe.parent)
    write_corpus("other.txt", seed=1)
    before = contents(run := train(recipe, "train.stop_at=2").run_dir)
    with pytest.raises(UserError, match=difference):
        train(recipe, change)
    assert contents(run) == before


def test_a_run_and_its_data_may_move(tmp_path):
    (tmp_path / "old").mkdir()
    train(write_recipe(tmp_path / "old"), "train.stop_at=2")
    moved = shutil.move(tmp_path / "old", tmp_path / "nouvel été")
    assert len(losses(train(moved / "small.yaml").run_dir)) == 8


def test_the_recorded_recipe_gives_the_same_run(recipe):
    run = train(recipe, "model.dropout=0.1", "data.val_fraction=0.1").run_dir
    assert read_metrics(train(run / "recipe.yaml", f"run_dir={recipe.parent / 'again'}").run_dir) == read_metrics(run)
    assert train(run / "recipe.yaml").speed is None


def test_a_finished_run_says_so_and_more_steps_extend_it(recipe, capsys):
    first = train(recipe)
    before = contents(first.run_dir)
    assert (train(recipe).loss, contents(first.run_dir)) == (first.loss, before)
    assert "is finished, at step 8" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"(?s)is finished.*optimizer.lr: 0.003 -> 0.1.*run_dir="):
        train(recipe, "optimizer.lr=0.1")
    assert contents(first.run_dir) == before
    assert [line["step"] for line in read_metrics(train(recipe, "train.steps=11").run_dir)] == list(range(1, 12))


def test_steps_past_the_checkpoint_and_a_torn_line_are_replaced(recipe):
    run = train(recipe, "checkpoint.every=4").run_dir
    expected = read_metrics(run)
    shutil.rmtree(run / "checkpoints/step-000008")
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-20])
    assert read_metrics(train(recipe).run_dir) == expected


def test_metrics_of_a_launch_that_never_saved_are_kept_aside(recipe):
    run = train(recipe, "train.stop_at=1").run_dir
    shutil.rmtree(run / "checkpoints")
    (run / ".saved").unlink()
    (run / "metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 9}) + "\n")
    assert len(losses(train(recipe).run_dir)) == 8
    assert json.loads((run / "unsaved-1-metrics.jsonl").read_text())["loss"] == 9


def test_a_users_own_recipe_in_the_run_folder_is_not_overwritten(recipe):
    mine = recipe.rename(recipe.with_name("recipe.yaml"))
    before = mine.read_text()
    with pytest.raises(UserError, match="did not write"):
        train(mine, f"run_dir={mine.parent}")
    assert mine.read_text() == before


def test_a_runs_recipe_loads_again_when_a_path_has_a_no_break_space(recipe):
    corpus = recipe.with_name("corpus.txt").rename(recipe.with_name("my\xa0corpus.txt"))
    run = train(recipe, f"data.train={corpus}").run_dir
    assert train(run / "recipe.yaml").finished
