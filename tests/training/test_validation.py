"""Named validation sets, and the bound on an evaluation's tokens."""

import numpy as np
import pytest
import torch

from tests.support.commands import read_metrics, write_corpus
from tests.support.data import opened, write_npy
from turnout import UserError, evaluate, train
from turnout.base.hardware import World
from turnout.data.loader import validation_batches

SETS = "data.val=[{path: a.txt, name: prose}, b.txt, {path: c.txt, name: prose}, {path: d.txt, name: 2024}]"


@pytest.fixture
def files(recipe, monkeypatch):
    monkeypatch.chdir(recipe.parent)
    for seed, name in enumerate("abcd", start=1):
        write_corpus(f"{name}.txt", words=40 * seed, seed=seed)


def test_each_named_set_has_the_loss_of_its_files_alone(recipe, files):
    run = train(recipe, SETS, "train.steps=2").run_dir
    line = read_metrics(run)[-1]
    alone = {name: evaluate(run, f"data.val={name}.txt") for name in "abcd"}
    for key, names in {"val_loss": "abcd", "val_loss/prose": "ac", "val_loss/2024": "d"}.items():
        losses, tokens = zip(*((alone[name].val_loss, alone[name].tokens) for name in names), strict=True)
        assert line[key] == pytest.approx(np.average(losses, weights=tokens))
    assert evaluate(run).sets == pytest.approx({"prose": line["val_loss/prose"], "2024": line["val_loss/2024"]})


def test_each_source_of_a_mixture_holds_out_a_set_of_its_own(recipe, files):
    (recipe.parent / "more").mkdir()
    write_corpus("more/a.txt", seed=9)
    mix = "data.train=[a.txt, more/a.txt, more/*.txt, {path: b.txt, name: web}]"
    sets = opened(["a.txt"], mix, "data.val_fraction=0.1").validation_sets
    assert sets == {"a": [0], "a-2": [1], "more": [2], "web": [3]}
    assert opened(["a.txt"], "data.val_fraction=0.1").validation_sets == {}
    with pytest.raises(UserError, match=r"data\.val.*name: a name has"):
        opened(["a.txt"], "data.val={path: b.txt, name: a/b}")


def test_a_bound_is_shared_among_the_sets_and_changes_nothing_that_fits(recipe, files, monkeypatch):
    whole = read_metrics(train(recipe, SETS, "train.steps=1", "run_dir=whole").run_dir)
    assert read_metrics(train(recipe, SETS, "train.steps=1", "eval.max_tokens=1e4", "run_dir=roomy").run_dir) == whole
    scored = []

    def watched(*arguments, **options):
        batches = list(validation_batches(*arguments, **options))
        scored.append(torch.cat([batch.labels[batch.labels >= 0] for batch in batches]).tolist())
        return batches

    monkeypatch.setattr("turnout.training.validation.validation_batches", watched)
    train(recipe, SETS, "train.steps=2", "eval={every: 1, max_tokens: 1200}")
    assert scored[:4] == scored[4:]
    smallest, *others = map(len, scored[:4])
    assert smallest == (recipe.parent / "a.txt").stat().st_size - 1
    assert 1200 - 32 < smallest + sum(others) <= 1200 and max(others) - min(others) <= 16


def test_the_bounded_tokens_are_spread_out_and_alike_on_any_ranks_and_at_twice_the_length(tmp_path):
    paths = write_npy(tmp_path / "train.npy", np.arange(999)), write_npy(tmp_path / "val.npy", np.arange(2**18))

    def labels(seq_len, ranks):
        data, limit = opened(paths[0], f"data.val={paths[1]}", seq_len=seq_len), 2**15 // seq_len
        shares = (
            validation_batches(data, ranks=World(1, ranks, rank), size=7, device=torch.device("cpu"), limit=limit)
            for rank in range(ranks)
        )
        return sorted(torch.cat([batch.labels[batch.labels >= 0] for share in shares for batch in share]).tolist())

    assert (chosen := labels(256, 1)) == labels(512, 3)
    assert np.bincount(np.array(chosen) // 2**16).tolist() == [2**13] * 4
