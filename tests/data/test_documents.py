import bz2
import gzip
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from compression import zstd

from turnout import UserError
from turnout.data import documents
from turnout.data.documents import TextFormat, read_documents

TEXT = "Où est la gare?\n\n線路 \u2028 поезд 🚂\n"
LINES = '{"text": "Où?\\nLà."}\n{"id": 2, "text": "線路 \u2028 \\ud83d\\ude82"}\n'
TEXTS = ["Où?\nLà.", "線路 \u2028 🚂"]
COMPRESSORS = {".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def read(path, data=None, **options):
    if data is not None:
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    fragments = read_documents([path], TextFormat(**options), lambda done: None)
    return "".join(text + "\0" * last for text, last in fragments).split("\0")[:-1]


@pytest.mark.parametrize("saved", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r")])
def test_text_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, saved):
    assert read(tmp_path / "a.txt", saved) == [TEXT]
    monkeypatch.setattr(documents, "FRAGMENT_CHARACTERS", 2)
    assert read(tmp_path / "a.txt") == [TEXT]


@pytest.mark.parametrize(
    "saved",
    [
        LINES,
        "\ufeff" + LINES.replace("\n{", "\n\ufeff{"),
        LINES.replace("\n", "\r\n"),
        "\n" + LINES.replace("\n", " \n\t\n"),
        LINES.rstrip(),
    ],
)
def test_json_lines_read_the_same_however_they_were_saved(tmp_path, saved):
    assert read(tmp_path / "a.JSONL", saved) == TEXTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_to_their_last_frame_or_refused(tmp_path, suffix):
    path, data = tmp_path / f"a.jsonl{suffix}", COMPRESSORS[suffix](LINES.encode())
    assert read(path, data * 3) == TEXTS * 3
    for damaged in (data + data[:-3], LINES):
        with pytest.raises(UserError, match=f"a.jsonl{suffix}"):
            read(path, damaged)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "this is not JSON"),
        ("[" * 100_000, "this is not JSON"),
        ('["a"]', "each line must be one JSON object"),
        ('{"txt": "a"}', "there is no field 'text'. Did you mean 'txt'"),
        ('{"text": null}', "'text' is null, not a string"),
        ('{"text": "\\ud83d"}', "'text' has half of a surrogate pair"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_reported_with_its_file_and_number(tmp_path, line, message):
    with pytest.raises(UserError, match=f"a.jsonl:4: {message}"):
        read(tmp_path / "a.jsonl", f"{LINES}\n{line}\n{LINES}")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_another_encoding_is_refused_with_its_line_until_it_is_named(tmp_path, name, encoding, line):
    text = '{"text": "a"}\n{"text": "café"}\n'
    with pytest.raises(UserError, match=f"{name}:{line}: this is not utf-8 text.*--encoding"):
        read(tmp_path / name, text.encode(encoding))
    assert read(tmp_path / name, encoding=encoding) == ([text] if name == "a.txt" else ["a", "café"])


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(UserError, match="a line may have 100 characters"):
        read(tmp_path / "a.jsonl", "x" * 1000)


def test_parquet_rows_are_documents(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS * 200, "gaps": ["a", None] * 200}), path, 150)
    assert read(path, field="body") == TEXTS * 200
    with pytest.raises(UserError, match="row 2: 'gaps' is null"):
        read(path, field="gaps")
    with pytest.raises(UserError, match="no field 'text'"):
        read(path)
