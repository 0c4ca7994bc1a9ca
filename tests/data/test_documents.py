import bz2
import gzip
import lzma

import pytest
from compression import zstd

from turnout import UserError
from turnout.data import documents
from turnout.data.documents import TextFormat, open_documents

TEXT = "Où est la gare?\n\n線路 \u2028 поезд 🚂\n"
LINES = '{"text": "Où?\\nLà."}\n{"id": 2, "text": "線路 \u2028 \\ud83d\\ude82"}\n'
TEXTS = ["Où?\nLà.", "線路 \u2028 🚂"]
COMPRESSORS = {".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def read(path, data=None, **options):
    if data is not None:
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    fragments = open_documents(path, TextFormat(**options)).read(lambda done: None)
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
        ('["a"]', "each row must be one JSON object"),
        ('{"txt": "a"}', "there is no field 'text'. Did you mean 'txt'"),
        ('{"text": 7}', "'text' is 7, not text"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_reported_with_its_file_and_number(tmp_path, line, message):
    with pytest.raises(UserError, match=f"a.jsonl:4: {message}"):
        read(tmp_path / "a.jsonl", f"{LINES}\n{line}\n{LINES}")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16-le", 1)])
def test_another_encoding_is_refused_with_its_line_until_it_is_named(tmp_path, name, encoding, line):
    text = "a\ncafé\n" if name == "a.txt" else '{"text": "a"}\n{"text": "café"}\n'
    with pytest.raises(UserError, match=f"{name}:{line}: this is not utf-8 text.*--encoding"):
        read(tmp_path / name, text.encode(encoding))
    assert read(tmp_path / name, encoding=encoding) == ([text] if name == "a.txt" else ["a", "café"])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_gives_the_encoding(tmp_path, encoding):
    assert read(tmp_path / "a.txt.gz", gzip.compress(f"\ufeff{TEXT}".encode(encoding))) == [TEXT]
    assert read(tmp_path / "a.jsonl", f"\ufeff{LINES}".encode(encoding)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("a.txt", LINES, "JSON Lines"),
        ("a.data", '[\n {"text": "a"}\n]', "a JSON array"),
        ("a", "id\ttext\n1\ta\n", "a table with a header"),
        ("a.jsonl", gzip.compress(b"{}"), "a gzip file"),
        ("a.csv", b"PK\x03\x04", "a zip archive"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("a.txt", "%PDF-1.7\n", "a PDF"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_a_file_that_is_not_what_its_name_says_is_refused_with_its_likely_format(tmp_path, name, content, format):
    with pytest.raises(UserError, match=f"{name} looks like {format}"):
        read(tmp_path / name, content)


def test_a_named_format_settles_what_a_file_is(tmp_path):
    assert read(tmp_path / "a.txt", LINES, format="json") == TEXTS
    assert read(tmp_path / "a.jsonl", LINES, format="text") == [LINES]


@pytest.mark.parametrize("name", ["a.jl", "a.jsonl.1", "a.ndjson", "a.json", "a.jsonl.07.gz"])
def test_json_lines_are_known_under_their_other_suffixes(tmp_path, name):
    assert read(tmp_path / name, gzip.compress(LINES.encode()) if name.endswith("gz") else LINES) == TEXTS
