"""A resumed run has the data that it had, down to a token, and one of format 1 reads it as it did."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import turnout
from tests.support.commands import losses, write_corpus, write_recipe
from tests.support.data import change_in_place, write_llmc, write_npy
from turnout import UserError
from turnout.data import record

IDS = np.random.default_rng(0).integers(0, 200, 10**6)
UNSAMPLED = 1024 + 2 * 502_000
"""A byte of an llm.c file of IDS that lies between the stretches that opening reads."""


def train(recipe, *overrides):
    return turnout.train(recipe, *overrides, quiet=True).run_dir


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A recipe on token files that count as too large to read at the start."""
    monkeypatch.setattr("turnout.data.corpus.MAX_SCANNED_TOKENS", 0)
    monkeypatch.setattr(record, "BLOCK_TOKENS", 2**18)
    write_llmc(tmp_path / "ids.bin", IDS)
    return write_recipe(tmp_path, data={"train": "ids.bin", "val_fraction": 0.0001}, model={"vocab_size": 256})


def test_one_changed_token_in_a_large_file_is_refused(tmp_path, large):
    run = train(large, "train.stop_at=2")
    train(large, "train.stop_at=4")
    change_in_place(tmp_path / "ids.bin", UNSAMPLED)
    with pytest.raises(UserError, match=r"ids\.bin differs from what the run trained on"):
        train(large)
    with pytest.raises(UserError, match=r"ids\.bin has changed since the run"):
        turnout.evaluate(run)
    moved = write_npy(tmp_path / "moved.npy", IDS, "int64")
    assert len(losses(train(large, f"data.train={moved}"))) == 8


def test_an_untouched_file_is_not_hashed_again_even_with_an_empty_cache(tmp_path, large, monkeypatch):
    train(large, "train.stop_at=2")
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(record, "cache_entry", lambda *arguments: pytest.fail("It was hashed again."))
    assert len(losses(train(large))) == 8
    os.utime(tmp_path / "ids.bin")
    with pytest.raises(pytest.fail.Exception):
        train(large)


def test_validation_data_may_be_renamed_but_not_changed_under_its_name(tmp_path):
    write_corpus(tmp_path / "held.txt", 50, seed=1)
    recipe = write_recipe(tmp_path, data={"val": "held.txt"})
    train(recipe, "train.stop_at=2")
    write_corpus(tmp_path / "held.txt", 50, seed=2)
    with pytest.raises(UserError, match=r"held\.txt has changed since the run validated on it"):
        train(recipe)
    assert len(losses(train(recipe, f"data.val={shutil.move(tmp_path / 'held.txt', tmp_path / 'new.txt')}"))) == 8


def test_a_run_of_format_1_goes_on_without_the_start_token_in_its_text_and_its_masks(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/start-token-v1", tmp_path, dirs_exist_ok=True)
    run = train(tmp_path / "tiny.yaml")
    assert losses(run)[2:] == pytest.approx([2.239005, 2.242923, 2.172493], rel=1e-5)
    recorded = yaml.safe_load((run / "recipe.yaml").read_text())["data"]
    assert (recorded["start_token"], recorded["start_of_document"]) == (False, None)
    assert train(tmp_path / "tiny.yaml") == run
