"""Every tabular format gives the documents that its rows hold, as text or as token ids."""

import csv
import io
import json

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import all_tokens, opened, write_table
from turnout import UserError
from turnout.data.documents import TextFormat, open_documents
from turnout.data.rows import batch

SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"]
TEXTS = ['She said, "naïve;\tcafé",\nand left.', "線路 \u2028 🚂", " [1, 2] ", "a\r\nb", "null", "007"]
IDS = [[5, 70_000, 0], [1], [9, 8, 7, 6]]


def read(path, data=None, **options):
    if data is not None:
        path.write_bytes(data.encode())
    return [document for document, _ in open_documents(path, TextFormat(**options)).read(lambda done: None)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_column_of_text(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(batch, "BATCH_CHARACTERS", 100)
    path = write_table(tmp_path / f"a{suffix}", {"id": list(range(1200)), "body": TEXTS * 200})
    assert read(path, field="body") == TEXTS * 200
    with pytest.raises(UserError, match=r"no field 'text'.*body"):
        read(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_column_of_ids_is_taken_exactly_with_a_document_in_each_row(tmp_path, suffix):
    path = write_table(tmp_path / f"a{suffix}", {"n": [0, 1, 2, 3, 4], "input_ids": [None, *IDS, []]})
    data = opened(path)
    assert all_tokens(path) == [token for row in IDS for token in row]
    assert (data.tokenizer, data.train[0].stream.document_ends.tolist()) == (None, [3, 4, 8])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_padding_is_left_out_where_a_mask_marks_it(tmp_path, suffix):
    columns = {"attention_mask": [[1, 1, 0], [0, 1, 1]], "ids": [[4, 5, 0], [0, 6, 7]]}
    assert all_tokens({"path": write_table(tmp_path / f"a{suffix}", columns), "field": "ids"}) == [4, 5, 6, 7]


@pytest.mark.parametrize("kind", [pyarrow.large_list(pyarrow.uint16()), pyarrow.list_(pyarrow.int64(), 2)], ids=str)
@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_every_kind_of_arrow_list_holds_ids(tmp_path, suffix, kind):
    rows = np.arange(1200).reshape(-1, 2).tolist()
    path = write_table(tmp_path / f"a{suffix}", {"tokens": pyarrow.array(rows, kind)})
    assert all_tokens(path) == list(range(1200))


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("a.jsonl", [1, 2.5], r"a\.jsonl:2: 'input_ids' is \[1, 2\.5\], not a whole list"),
        ("a.parquet", [1, None], r"a\.parquet, row 2: 'input_ids' is \[1, None\]"),
        ("a.csv", "[1 2 ... 9]", r"a\.csv:3: 'input_ids' is '\[1 2 \.\.\. 9\]'"),
        ("a.arrow", [1, -100], "the id -100, which is no token id"),
    ],
)
def test_a_row_that_is_not_of_ids_is_named(tmp_path, name, cell, message):
    with pytest.raises(UserError, match=message):
        opened(write_table(tmp_path / name, {"input_ids": [[1, 2], cell]}))


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("a.jsonl", ["ab", None, "\ud83d", "é"]),
        ("a.json", ["ab", float("nan"), "x\udc00", "é"]),
        ("a.parquet", [b"\xef\xbb\xbfab", None, b"\xff", "é".encode()]),
        ("a.arrow", pyarrow.array([b"ab", None, b"\xed\xa0\xbd", "é".encode()]).view(pyarrow.string())),
    ],
)
def test_null_and_broken_rows_are_counted_and_left_out(tmp_path, name, column):
    if isinstance(column, list):
        write_table(tmp_path / name, {"text": column})
    else:
        table = pyarrow.table({"text": column})
        with pyarrow.ipc.new_stream(tmp_path / name, table.schema) as stream:
            stream.write_table(table)
    assert bytes(all_tokens(tmp_path / name)).decode() == "abé"
    notes = " ".join(opened(tmp_path / name, seq_len=1).notes)
    assert "left out 1 empty document" in notes and "left out 1 row(s) that are not valid text" in notes


def test_a_binary_column_that_is_not_text_is_refused(tmp_path):
    with pytest.raises(UserError, match="2 of its 3 rows are not UTF-8"):
        read(write_table(tmp_path / "a.parquet", {"text": [b"\x89PNG", b"ok", b"\xff\xd8"]}))


def test_a_dictionary_column_under_no_suffix(tmp_path):
    path = write_table(tmp_path / "a.parquet", {"text": pyarrow.array(TEXTS).dictionary_encode()})
    assert read(path.rename(tmp_path / "3f9a")) == TEXTS


@pytest.mark.parametrize(
    "saved",
    [
        'id,text\n1,"a,b"\n2,c;d',
        '\ufeff"ID";"Text"\r\n1;a,b\r\n;\r\n\r\n2;"c;d"\r\n',
        'sep=;\nid; text\n1;a,b\n2;"c;d"\n',
        "\ntext|id\ra,b|1\rc;d|2\r",
    ],
)
def test_csv_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert [text for text in read(tmp_path / "a.csv", saved) if text] == ["a,b", "c;d"]


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', r"a\.csv:4: .*3 cell\(s\), and the header has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', r"a\.csv:2: .*never closed"),
        ("a.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("a.tsv", 'id\ttext\n1\t"Go," she said.\n', r"a\.tsv:2: .*quoted: false"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', r"a\.json:3: this is not JSON"),
        ("a.json", '[\n{"text": "a"},\n{"txt": "b"}\n]', r"a\.json:3: there is no field"),
        ("a.json", '[\n{"text": "a"}', "cut short"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "more after the array"),
    ],
)
def test_a_malformed_row_is_reported_with_its_line(tmp_path, name, saved, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, saved)


def test_quotes_can_be_part_of_the_text(tmp_path):
    assert read(tmp_path / "a.tsv", 'id\ttext\n1\t"Go," she said.\n', quoted=False) == ['"Go," she said.']


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", ""), ("a.json", "[")])
def test_an_endless_row_is_refused(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(batch, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(batch, "BATCH_CHARACTERS", 10)
    with pytest.raises(UserError, match="a row may have 100 characters"):
        read(tmp_path / name, start + '{"text": "' + "x" * 1000)


VALUES = st.recursive(st.none() | st.booleans() | st.floats() | st.text(), st.lists, max_leaves=4)


@given(st.lists(st.tuples(st.text(), VALUES), max_size=6), st.integers(1, 40), st.sampled_from([None, 1]))
def test_a_json_array_may_be_cut_into_reads_anywhere(tmp_path_factory, rows, size, indent):
    saved = json.dumps([{"other": other, "text": text} for text, other in rows], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch, "BATCH_CHARACTERS", size)
        assert read(tmp_path_factory.getbasetemp() / "cut.json", saved) == [text for text, _ in rows]


CELLS = st.text('a é",;\t\r\n', max_size=6)


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=6), st.integers(1, 20), st.sampled_from(",;\t"), st.booleans())
def test_csv_gives_what_the_standard_library_wrote_wherever_reads_cut_it(tmp_path_factory, rows, size, between, quote):
    quoting = csv.QUOTE_ALL if quote else csv.QUOTE_MINIMAL
    csv.writer(saved := io.StringIO(), delimiter=between, quoting=quoting).writerows([("a", "text", "c"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch, "BATCH_CHARACTERS", size)
        assert read(tmp_path_factory.getbasetemp() / "cut.csv", saved.getvalue()) == [text for _, text, _ in rows]
