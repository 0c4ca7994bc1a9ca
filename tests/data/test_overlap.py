"""No validation token is trained on, wherever files and ranges can show it."""

import gzip
import shutil

import numpy as np
import pytest

from tests.support.data import opened, prose, write_jsonl, write_llmc, write_npy
from turnout import UserError, prepare


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "shards").mkdir()
    for number in range(3):
        write_npy(tmp_path / f"shards/{number}.npy", np.arange(5000) + 5000 * number)
    return tmp_path / "shards"


def test_a_file_inside_the_training_folder_is_refused(shards):
    with pytest.raises(UserError, match=r"1\.npy is also in data\.val"):
        opened(shards, f"data.val={shards / '1.npy'}")
    with pytest.raises(UserError, match=r"1\.npy is also in data\.val"):
        opened(shards / "1.npy", f"data.val={shards}")
    assert opened(shards / "[02].npy", f"data.val={shards / '1.npy'}").validation_tokens == 4999


@pytest.mark.parametrize(("start", "stop", "named"), [(5000, 10_000, r"1\.npy"), (0, 15_000, "shards")])
def test_a_copy_is_found_in_another_format(tmp_path, shards, start, stop, named):
    copy = write_llmc(tmp_path / "copy.bin", np.arange(start, stop))
    with pytest.raises(UserError, match=rf"{named} has the same tokens as .*copy\.bin"):
        opened(shards, f"data.val={copy}")


def test_a_copy_of_text_is_found_even_in_a_folder_that_was_prepared_from_it(tmp_path):
    (tmp_path / "books").mkdir()
    for number in range(3):
        write_jsonl(tmp_path / f"books/{number}.jsonl", [prose(50, number), "", prose(9, number)])
    (held := tmp_path / "held.jsonl.gz").write_bytes(gzip.compress((tmp_path / "books/1.jsonl").read_bytes()))
    prepare(tmp_path / "books", tmp_path / "tokens")
    for train in ("books", "tokens"):
        with pytest.raises(UserError, match=r"1\.jsonl.* has the same tokens as .*held\.jsonl\.gz"):
            opened(tmp_path / train, f"data.val={held}")


def test_a_tail_that_another_source_or_a_copy_trains_on_is_refused(shards):
    assert opened(shards, "data.val_fraction=0.2").validation_tokens == 2999
    for nested in ("0.npy", "2.npy"):
        with pytest.raises(UserError, match=f"{nested} is also in the part that is held out"):
            opened([shards, shards / nested], "data.val_fraction=0.2")
    shutil.copy(shards / "0.npy", shards / "3.npy")
    with pytest.raises(UserError, match=r"0\.npy has the same tokens as .*3\.npy"):
        opened(shards, "data.val_fraction=0.2")


def test_one_source_listed_twice_holds_out_the_same_tail(shards):
    assert opened([shards, shards], "data.val_fraction=0.2").validation_tokens == 2 * 2999


def test_the_very_same_path_is_allowed_with_a_warning(shards):
    assert "in both data.train and data.val" in opened({"path": shards, "weight": 2}, f"data.val={shards}").notes[1]


def test_a_stub_that_recurs_in_large_data_is_no_overlap(tmp_path):
    for seed, split in enumerate("ab"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "__init__.py").write_text("# A package.\n")
        (tmp_path / split / "module.py").write_text(prose(1000, seed), "utf-8")
    assert opened(tmp_path / "a", f"data.val={tmp_path / 'b'}").held_out
