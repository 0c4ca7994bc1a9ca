import json
import pickle

import numpy as np
import pytest

from tests.support.data import all_tokens, opened, write_mds
from turnout import UserError, prepare
from turnout_plugins.sources import mds_shard

IDS = np.random.default_rng(0).integers(0, 70_000, 960)
RAGGED = np.split(IDS, [1, 9, 300, 330, 700])


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("encoding", "rows"),
    [
        ("bytes", RAGGED),
        ("ndarray:int32", [row.astype("int32") for row in RAGGED]),
        ("ndarray", [row.astype("uint32") for row in RAGGED]),
        ("ndarray:int64", list(IDS.reshape(6, 2, 80))),
        ("ndarray:int64:160", list(IDS.reshape(6, 160))),
    ],
)
@pytest.mark.parametrize("others", [False, True])
def test_rows_are_joined_with_nothing_between_them(tmp_path, encoding, rows, others, compress):
    encodings = {"id": "int", "title": "str", "tokens": encoding, "url": "str"} if others else {"tokens": encoding}
    table = [(bytes(8), b"x" * n, row, b"url") if others else (row,) for n, row in enumerate(rows)]
    fixed = ["id", "tokens"] if encoding.count(":") == 2 else ["id"]
    write_mds(tmp_path, [table[:4], table[4:]], encodings, fixed=fixed, compress=compress)
    stream = opened(tmp_path).train[0].stream
    assert stream.read(0, stream.length).tolist() == IDS.tolist()
    starts = np.arange(0, 900, 7)
    assert np.array_equal(stream.windows(starts, 40), IDS[starts[:, None] + np.arange(40)])


def test_a_shard_as_mosaics_writer_lays_it_out(tmp_path):
    write_mds(tmp_path, [[(np.array([1], "int32"),)] * 2], {"tokens": "ndarray:int32"})
    rows = "0a000000 0402 46000000 69000000" + "06000000 0401 72000000"
    (tmp_path / "shard.00000.mds").write_bytes(bytes.fromhex("02000000 12000000 20000000 2a000000 7b7d" + rows))
    assert all_tokens(tmp_path) == [70, 105, 114]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickled_column_is_never_loaded(tmp_path):
    rows = [(pickle.dumps(Trap(tmp_path / "sprung")), IDS)]
    folder = write_mds(tmp_path / "mds", [rows], {"extra": "pkl", "tokens": "bytes"})
    assert all_tokens(folder) == IDS.tolist()
    with pytest.raises(UserError, match="nothing is ever unpickled"):
        opened({"path": folder, "column": "extra"})
    assert not (tmp_path / "sprung").exists()


def test_a_bytes_column_of_another_dtype_needs_that_dtype(tmp_path):
    write_mds(tmp_path, [[(IDS.astype("int32"),)]], {"tokens": "bytes"}, compress=True)
    with pytest.raises(UserError, match=r"shard\.00000\.mds\.zstd, token 0: .* Check the file's dtype"):
        opened(tmp_path)
    assert all_tokens({"path": tmp_path, "dtype": "int32"}) == IDS.tolist()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("encoding", ["str", "bytes"])
def test_a_column_of_text_has_a_document_in_each_row(tmp_path, encoding, compress):
    texts = [b"one", "線路".encode(), b"", b"\xff", b"three"]
    rows = [(b"x" * n, text) for n, text in enumerate(texts)]
    folder = write_mds(tmp_path / "mds", [rows[:2], rows[2:]], {"id": "str", "text": encoding}, compress=compress)
    stream = opened(folder).train[0].stream
    assert bytes(all_tokens(folder)).decode() == "one線路three"
    assert stream.document_ends.tolist() == [3, 9, 14]
    made = prepare(folder, tmp_path / "out", field="text")
    assert (made.documents, made.empty_documents, made.broken_documents) == (3, 1, 1)


def test_only_the_first_to_open_a_shard_with_two_columns_looks_into_its_rows(tmp_path, monkeypatch):
    write_mds(tmp_path, [[(b"x" * n, row) for n, row in enumerate(RAGGED)]], {"id": "str", "tokens": "bytes"})
    opened(tmp_path)
    monkeypatch.delattr(mds_shard, "find_cells")
    assert all_tokens(tmp_path) == IDS.tolist()


def test_a_dtype_that_the_column_would_not_use_is_refused(tmp_path):
    write_mds(tmp_path, [[(IDS,)]], {"tokens": "ndarray:int64"})
    with pytest.raises(UserError, match="`dtype` does not apply"):
        opened({"path": tmp_path, "dtype": "int32"})


def test_one_split_of_a_folder_is_chosen(tmp_path):
    for name, ids in (("train", IDS[:900]), ("val", IDS[900:])):
        write_mds(tmp_path / name, [[(ids,)]], {"tokens": "bytes"})
    with pytest.raises(UserError, match="both training and held-out"):
        opened(tmp_path)
    assert all_tokens({"path": tmp_path, "split": "validation"}) == IDS[900:].tolist()


def test_a_missing_column_or_shard_is_named(tmp_path):
    write_mds(tmp_path, [[(IDS,)]] * 2, {"ids": "bytes"})
    with pytest.raises(UserError, match="no column 'tokens', only ids"):
        opened(tmp_path)
    (tmp_path / "shard.00001.mds").unlink()
    with pytest.raises(UserError, match=r"shard\.00001\.mds: No such file"):
        opened({"path": tmp_path, "column": "ids"})


def test_subfolders_are_read_once_whether_or_not_their_indexes_were_merged(tmp_path):
    merged = []
    for name, ids in zip("ab", np.split(IDS, 2), strict=True):
        index = write_mds(tmp_path / name, [[(ids,)]], {"tokens": "bytes"}) / "index.json"
        merged += json.loads(index.read_text().replace("shard.0", f"{name}/shard.0"))["shards"]
    assert all_tokens(tmp_path) == IDS.tolist()
    (tmp_path / "index.json").write_text(json.dumps({"version": 2, "shards": merged}))
    assert all_tokens(tmp_path) == IDS.tolist()


def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path):
    index = write_mds(tmp_path, [[(IDS,)]], {"tokens": "bytes"}) / "index.json"
    index.write_text(index.read_text().replace("shard.0", "../shard.0"))
    with pytest.raises(UserError, match="outside its folder"):
        opened(tmp_path)


def test_a_compressed_shard_is_unpacked_again_when_it_changes(tmp_path):
    for ids in (IDS, IDS[::-1].copy()):
        assert all_tokens(write_mds(tmp_path, [[(ids,)]], {"tokens": "bytes"}, compress=True)) == ids.tolist()
