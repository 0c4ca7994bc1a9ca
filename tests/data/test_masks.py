import numpy as np
import pytest

from tests.support.data import opened, write_jsonl, write_megatron, write_npy
from turnout import UserError
from turnout.data.loader import read_samples
from turnout.data.tokenizer import ByteTokenizer

MASKED = "data.mask_documents=true"
S, E = 200, 201


def tokenizer(start_id=S, end=E, start=()):
    made = ByteTokenizer()
    made.start_id, made.end_of_document, made.start, made.own_start = start_id, end, start, start
    return made


def starts(path, *overrides, **arguments):
    return read_samples(opened(path, MASKED, *overrides, seq_len=8, **arguments), np.array([0]))["starts"][0].tolist()


@pytest.mark.parametrize(
    ("ids", "known"),
    [
        ([S, 1, 2, S, 3, S, 4, 5, 6], tokenizer()),
        ([1, 2, E, 3, E, 4, 5, 6, 7], tokenizer()),
        ([S, 1, E, S, E, S, 4, 5, 6], tokenizer(start=(S,))),
        ([1, 2, E, 3, E, 4, 5, 6, 7], tokenizer(start_id=E)),
        ([E, 1, 2, E, 3, E, 4, 5, 6], tokenizer(start_id=E, start=(E,))),
    ],
)
def test_either_token_marks_a_boundary(tmp_path, ids, known):
    assert starts(write_npy(tmp_path / "a.npy", ids), model_tokenizer=known) == [0, 0, 0, 3, 3, 5, 5, 5]


def test_the_start_token_can_be_named_without_a_tokenizer(tmp_path):
    path = write_npy(tmp_path / "a.npy", [S, 1, 2, S, 3, S, 4, 5, 6])
    assert starts(path, f"data.start_of_document={S}") == [0, 0, 0, 3, 3, 5, 5, 5]


def test_an_index_marks_boundaries_that_no_token_does(tmp_path):
    path = write_megatron(tmp_path / "a", [[[1], [2, 3]], [[4, 5]], [[6, 7, 8, 9]]])
    assert starts(path) == [0, 0, 0, 3, 3, 5, 5, 5]


def test_masks_that_would_find_no_boundary_are_an_error(tmp_path):
    marked, unmarked = write_npy(tmp_path / "a.npy", [1, E] * 9), write_npy(tmp_path / "b.npy", [S, *[1] * 20, E])
    with pytest.raises(UserError, match=r"b\.npy does not have the start token \(200\) or the end token \(201\)"):
        opened([marked, unmarked], MASKED, model_tokenizer=tokenizer())
    book = write_jsonl(tmp_path / "book.jsonl", ["one long document"])
    with pytest.raises(UserError, match=r"book\.jsonl is one document"):
        opened(book, MASKED)
    assert opened([marked, book], MASKED, model_tokenizer=tokenizer()).masked
