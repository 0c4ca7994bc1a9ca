"""Which of a folder's files are trained on."""

import json

import pytest

from tests.support.data import all_tokens, opened, write_jsonl, write_table
from turnout import UserError

SIDE_FILES = [
    "README.md",
    "LICENSE",
    "_SUCCESS",
    "SHA256SUMS",
    "dataset_info.json",
    "metadata.csv",
    "a.jsonl.idx",
    "a.jsonl.idx.npy",
    "a.txt~",
    "Thumbs.db",
    "download.py",
]


def text_of(entry):
    return bytes(all_tokens(entry)).decode()


def write_files(folder, *names):
    """Each holds its own name and a semicolon."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{name};")


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.parquet"])
def test_side_files_are_left_out_and_listed(tmp_path, name, pattern):
    text = "the data " * 5
    write_files(tmp_path, *SIDE_FILES)
    (tmp_path / "cover.png").write_bytes(b"\x89PNG\r\n")
    (tmp_path / name).write_text(text) if name == "a.txt" else write_table(tmp_path / name, {"text": [text]})
    assert text_of(tmp_path / pattern) == text
    assert "left out 12 file(s) that are not its data: LICENSE, README.md," in opened(tmp_path / pattern).notes[0]


def test_side_files_are_data_when_they_alone_are_named(tmp_path):
    write_files(tmp_path, "a/README.md", "b/README.md")
    assert text_of(tmp_path / "a/README.md") == "a/README.md;"
    assert text_of(tmp_path / "*/README.md") == "a/README.md;b/README.md;"
    with pytest.raises(UserError, match="holds no data"):
        opened(tmp_path)


def test_a_corpus_of_code_is_read_whole(tmp_path):
    write_files(tmp_path, "Makefile", "a.c", "b.py", "notes.txt")
    assert text_of(tmp_path) == "Makefile;a.c;b.py;notes.txt;"


def test_a_small_table_does_not_make_the_rest_of_a_folder_side_files(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["row"])
    (tmp_path / "b.c").write_text("int x;" * 20_000)
    with pytest.raises(UserError, match=r"Most of .* such as .*b\.c"):
        opened(tmp_path)
    assert text_of({"path": tmp_path, "format": "text"}).endswith("int x;")


def test_rows_under_an_unknown_suffix_are_not_dropped(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["one"])
    write_jsonl(tmp_path / "b.data", ["two"])
    with pytest.raises(UserError, match=r"b\.data looks like JSON Lines"):
        opened(tmp_path)
    assert text_of({"path": tmp_path, "format": "jsonl"}) == "onetwo"


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("a.txt", "field", "text"), ("a.parquet", "encoding", "cp1252"), ("a.jsonl", "quoted", False)],
)
def test_an_option_that_would_not_be_used_is_an_error(tmp_path, name, option, value):
    write_files(tmp_path, name)
    with pytest.raises(UserError, match=f"`{option}` does not apply to .*{name}"):
        opened({"path": tmp_path / name, option: value})


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("data/train-00000-of-00001.txt", "data/validation-00000-of-00001.txt"),
        ("train/a.txt", "val/a.txt"),
        ("wiki.train.raw", "wiki.valid.raw"),
        ("training_1.txt", "dev_1.txt"),
    ],
)
def test_a_folder_with_both_splits_needs_one_chosen(tmp_path, train, validation):
    write_files(tmp_path, train, validation, "README.md", "LICENSE", *(f"book-{letter}.txt" for letter in "abc"))
    with pytest.raises(UserError, match=r"both training and held-out files.*split: train"):
        opened(tmp_path)
    assert text_of({"path": tmp_path, "split": "train"}) == f"{train};"
    assert text_of({"path": tmp_path, "split": "validation"}) == f"{validation};"
    with pytest.raises(UserError, match=r"no files of the split 'test'. It has: train, validation"):
        opened({"path": tmp_path, "split": "test"})


def test_titles_that_only_mention_a_split_are_no_splits(tmp_path):
    names = ["a.txt", "acid test.txt", "b.txt", "night train.txt"]
    write_files(tmp_path, *names)
    assert text_of(tmp_path) == ";".join([*names, ""])


def test_a_datasets_folder_is_the_files_that_its_state_lists(tmp_path):
    for split in ("books", "web"):
        (tmp_path / split).mkdir()
        for name in ("data-00000-of-00001.arrow", "data-00001-of-00002.arrow", "cache-0a1b.arrow"):
            write_table(tmp_path / split / name, {"text": [f"{split}/{name}"]})
        state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
        (tmp_path / split / "state.json").write_text(json.dumps(state))
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": ["books", "web"]}))
    with pytest.raises(UserError, match="Choose one split"):
        opened(tmp_path)
    assert text_of({"path": tmp_path, "split": "web"}) == text_of(tmp_path / "web") == "web/data-00000-of-00001.arrow"
    (tmp_path / "web/data-00000-of-00001.arrow").unlink()
    with pytest.raises(UserError, match=r"00001\.arrow is missing"):
        opened(tmp_path / "web")
