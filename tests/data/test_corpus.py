import os

import numpy as np
import pytest
import yaml

from tests.support.data import (
    all_tokens,
    data_recipe,
    opened,
    prose,
    write_jsonl,
    write_llmc,
    write_mds,
    write_npy,
    write_tokenizer,
)
from turnout import UserError, prepare
from turnout.data import corpus
from turnout.data.corpus import open_data, open_validation
from turnout.data.tokenizer import load_tokenizer
from turnout.recipe.recipe import load_recipe

IDS = np.arange(101) % 90


@pytest.fixture
def npy(tmp_path):
    return write_npy(tmp_path / "ids.npy", IDS)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.npy", "a.bin"])
def test_a_missing_or_empty_file_is_named(tmp_path, name):
    with pytest.raises(UserError, match=f"data.train: .*{name} does not exist"):
        opened(tmp_path / name)
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=f"data.train: .*{name} is empty"):
        opened(tmp_path / name)


def test_paths_that_hold_no_data_are_refused_without_waiting(tmp_path):
    for path, message in ((tmp_path, "holds no files"), (tmp_path / "*.txt", "matches no files")):
        with pytest.raises(UserError, match=message):
            opened(path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="a pipe"):
        opened(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("train:\n    path: ids.npy\n    wieght: 2", r"r\.yaml:4: data\.train\.wieght: unknown key\. .*weight"),
        ("train:\n  - ids.npy\n  - lost.npy", r"r\.yaml:4: data\.train: .*lost\.npy does not exist"),
        ("train: {source: nyp, path: ids.npy}", "Did you mean 'npy'"),
        ("train: {source: npy}", r"data\.train\.path: this key is required"),
        ("train: {source: stdlib, path: ids.npy}", r"data\.train\.path: unknown key"),
        ("train: [{path: ids.npy, weight: 2}, ids.npy]", "every source a weight, or none"),
        ("train: [{path: ids.npy, weight: 0}]", "weight"),
        ("train: {weight: 2}", "give a path or a source"),
        ("train: ids.npy\n  val: {path: ids.npy, weight: 2}", "takes no weights"),
        ("train: ids.npy\n  val: ids.npy\n  val_fraction: 0.1", "val or val_fraction, not both"),
        ("train: ids.npy\n  val_fraction: 0.001", "raise data.val_fraction"),
        ("train: ids.npy\n  val_fraction: 0.97", "has 3 tokens to train on, and one sample needs 5"),
        ("train: ids.npy\n  mask_documents: true", "nothing says where the documents"),
        ("train: [[ids.npy]]", "write a path"),
        ("shuffle: true", "name the data to train on"),
    ],
)
def test_mistakes_in_the_data_section(tmp_path, npy, section, message):
    (tmp_path / "r.yaml").write_text(f"data:\n  {section}\n")
    with pytest.raises(UserError, match=message):
        open_data(load_recipe(tmp_path / "r.yaml"), seq_len=4)


def test_the_recorded_section_opens_the_same_data_from_anywhere(tmp_path):
    folder = tmp_path / "mes données"
    folder.mkdir()
    IDS.astype("uint32").tofile(folder / "é 1.bin")
    sources = "[{path: é *.bin, dtype: uint32, weight: 0.3}, {source: stdlib, megabytes: 0.01, weight: 0.7}]"
    (folder / "r.yaml").write_text(f"data: {{train: {sources}, val_fraction: 0.2}}", "utf-8")
    recipe = load_recipe(folder / "r.yaml")
    (tmp_path / "record.yaml").write_text(yaml.safe_dump({"data": recipe.settings.data.model_dump(mode="json")}))
    again = load_recipe(tmp_path / "record.yaml")
    assert again.settings.data == recipe.settings.data
    assert open_data(again, seq_len=4).fingerprint == open_data(recipe, seq_len=4).fingerprint


def test_the_vocabulary_is_the_given_one_or_the_tokenizers_or_the_datas(npy):
    assert opened(npy, "data.tokenizer=bytes", vocab_size=300).vocab_size == 300
    assert opened(npy, "data.tokenizer=bytes").vocab_size == 256
    assert (opened(npy).vocab_size, opened(npy).tokenizer) == (90, None)
    with pytest.raises(UserError, match="token 89: the id 89 is outside the vocabulary of 89"):
        opened(npy, vocab_size=89)
    with pytest.raises(UserError, match="too small for the 256 token ids"):
        opened(npy, "data.tokenizer=bytes", vocab_size=100)


def test_validation_ids_are_checked_too(tmp_path, npy):
    with pytest.raises(UserError, match=r"data\.val: .*the id 95"):
        opened(npy, f"data.val={write_npy(tmp_path / 'val.npy', [1, 95])}", vocab_size=90)


def test_a_vocabulary_is_not_guessed_from_a_part_of_the_data(npy, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_SCANNED_TOKENS", 100)
    with pytest.raises(UserError, match=r"Set model\.vocab_size or data\.tokenizer"):
        opened(npy)


def test_text_is_not_read_as_bytes_beside_another_tokenizers_ids(tmp_path):
    (tmp_path / "val.txt").write_text("some text")
    with pytest.raises(UserError, match=r"outside the vocabulary of 256.*data\.tokenizer"):
        opened(write_npy(tmp_path / "a.npy", IDS * 500), f"data.val={tmp_path / 'val.txt'}", vocab_size=50_257)


def test_all_must_agree_on_the_tokenizer(tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", [prose(30)])
    for name, family in (("one", "byte_level"), ("two", "sentencepiece")):
        write_tokenizer(tmp_path / f"{name}.json", family)
        prepare([text], tmp_path / name, tokenizer=str(tmp_path / f"{name}.json"))
    one, two = tmp_path / "one", tmp_path / "two"
    assert all_tokens([text, one]) == all_tokens(one, f"data.tokenizer={one}.json")
    assert all_tokens(text, model_tokenizer=load_tokenizer(two)) == all_tokens(two)
    for attempt in (
        lambda: opened(one, "data.tokenizer=bytes"),
        lambda: opened(one, f"data.val={two}"),
        lambda: opened(one, model_tokenizer=load_tokenizer(two)),
        lambda: opened(text, f"data.tokenizer={one}", model_tokenizer=load_tokenizer(two)),
    ):
        with pytest.raises(UserError, match=r"'one\.json'.*their ids differ"):
            attempt()


def test_the_fingerprint_is_of_the_tokens_and_not_of_their_path_or_format(tmp_path, npy):
    (tmp_path / "a.txt").write_bytes(bytes((IDS + 32).tolist()))
    copies = [
        tmp_path / "a.txt",
        write_npy(tmp_path / "b.npy", IDS + 32, ">i8"),
        write_llmc(tmp_path / "c.bin", IDS + 32),
        write_mds(tmp_path / "d", [[(IDS[:9] + 32,)], [(IDS[9:] + 32,)]], {"tokens": "bytes"}, compress=True),
    ]
    assert len({opened(path).fingerprint for path in copies}) == 1


def test_the_fingerprint_changes_with_all_that_changes_the_samples(tmp_path, npy):
    other = write_npy(tmp_path / "other.npy", np.where(np.arange(101) == 50, 0, IDS))

    def mixed(*weights):
        return opened([{"path": path, "weight": weight} for path, weight in zip((npy, other), weights, strict=True)])

    variants = [opened(npy), opened(other), opened(npy, "data.val_fraction=0.1"), mixed(1, 2), mixed(2, 1)]
    assert len({data.fingerprint for data in variants}) == len(variants)
    assert mixed(0.1, 0.2).fingerprint == mixed(1, 2).fingerprint
    assert opened(npy, f"data.val={other}").fingerprint == opened(npy).fingerprint


def test_a_huge_file_is_known_by_its_size_and_by_parts_of_it(tmp_path):
    fingerprints = set()
    for size, last in ((10**11, 0), (10**11, 1), (10**11 + 2, 1)):
        with (tmp_path / "huge.bin").open("wb") as file:
            file.seek(size - 2)
            file.write(bytes([last, 0]))
        data = opened(tmp_path / "huge.bin", vocab_size=9)
        assert data.tokens == size // 2
        fingerprints.add(data.fingerprint)
    assert len(fingerprints) == 3


def test_repetition_is_announced(npy):
    assert not list(opened(npy, "train.global_batch=5").reading.repeats(5))
    (note,) = opened(npy, "train.global_batch=26").reading.repeats(5)
    assert "25 sample(s), which repeat, even within a batch" in note


def test_validation_opens_without_the_training_data(tmp_path, npy):
    recipe = data_recipe(tmp_path / "gone.txt", f"data.val={npy}")
    assert open_validation(recipe, seq_len=4, vocab_size=90).validation_tokens == 100
    with pytest.raises(UserError, match="no validation data"):
        open_validation(data_recipe(npy), seq_len=4)


def test_text_is_not_read_as_bytes_for_a_model_that_was_trained_on_other_ids(tmp_path, npy):
    (tmp_path / "val.txt").write_text("some text")
    with pytest.raises(UserError, match="the model has no tokenizer"):
        open_validation(data_recipe(npy, f"data.val={tmp_path / 'val.txt'}"), seq_len=4, vocab_size=50_257)


PLUGIN = """
import numpy as np
import turnout
from turnout.api import Claim, DataSource, RecipePath, TokenStream

class Numbers(TokenStream):
    def __init__(self, path):
        self.name, self.ids = str(path), np.loadtxt(path, int)
        self.length = len(self.ids)

    def read(self, start, stop):
        return self.ids[start:stop]

class Decimal(DataSource):
    path: RecipePath

    @classmethod
    def claim(cls, files):
        return Claim.BY_SUFFIX if files[0].suffix in (".ids", ".bin") else Claim.NO

    def open(self, tokenizer):
        return Numbers(self.path)

@turnout.hookimpl
def turnout_source():
    yield turnout.Component("decimal", "Ids written out", Decimal)
    yield turnout.Component("broken", "Cannot be loaded", "no_such_module:Source")
"""


def test_a_plugins_source_claims_files_as_an_equal(tmp_path):
    (tmp_path / "decimal_source.py").write_text(PLUGIN)
    plugins = f"plugins=[{tmp_path / 'decimal_source.py'}]"
    for name in ("a.ids", "a.bin"):
        (tmp_path / name).write_text("3 1 4 1 5")
    assert all_tokens(tmp_path / "a.ids", plugins) == [3, 1, 4, 1, 5]
    with pytest.raises(UserError, match="could be read by turnout/bin or decimal_source/decimal"):
        opened(tmp_path / "a.bin", plugins)
    assert all_tokens({"path": tmp_path / "a.bin", "source": "decimal"}, plugins) == [3, 1, 4, 1, 5]
