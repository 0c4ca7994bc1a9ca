import json
import os
import random
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.data import (
    all_tokens,
    change_in_place,
    opened,
    prose,
    write_jsonl,
    write_llmc,
    write_mds,
    write_megatron,
    write_tokenizer,
)
from turnout import UserError, prepare
from turnout.data import cache, documents, encoding
from turnout.data.prepared import open_prepared
from turnout.data.tokenizer import load_tokenizer

TEXTS = [prose(20, seed) for seed in range(5)]


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", TEXTS)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A cache of this test's own."""
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/text"


def test_each_document_is_followed_by_the_tokenizers_end(tmp_path, corpus):
    theirs = write_tokenizer(tmp_path / "mine.json")
    prepare([corpus], tmp_path / "out", tokenizer=str(tmp_path / "mine.json"))
    (tmp_path / "mine.json").unlink()
    assert all_tokens(tmp_path / "out") == [token for text in TEXTS for token in [*theirs.encode(text).ids, 1]]
    assert opened(tmp_path / "out").vocab_size == theirs.get_vocab_size()


@pytest.mark.parametrize("marked", [False, "end", "both"])
@pytest.mark.parametrize("seed", range(8))
def test_batches_change_no_token_and_no_document_end(tmp_path, monkeypatch, seed, marked):
    chance = random.Random(seed)
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 200)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", chance.choice([1, 150, 1000, 10**6]))
    monkeypatch.setattr(documents, "FRAGMENT_CHARACTERS", 300)
    texts = [prose(chance.choice([1, 9, 300]), n) if chance.random() < 0.6 else "" for n in range(24)]
    for number, text in enumerate(texts[:8]):
        (tmp_path / f"in-{number}.txt").write_text(text, encoding="utf-8")
    write_jsonl(tmp_path / "in-8.jsonl", texts[8:])
    expected = [list(text.encode()) for text in texts if text]
    if marked:
        theirs = write_tokenizer(tmp_path / "mine.json")
        if marked == "both":
            theirs.post_processor = processors.TemplateProcessing("<unk> $A", special_tokens=[("<unk>", 0)])
            theirs.save(str(tmp_path / "mine.json"))
        expected = [[*theirs.encode(text).ids, theirs.token_to_id("<|endoftext|>")] for text in texts if text]

    made = prepare(tmp_path / "in-*", tmp_path / "out", tokenizer=str(tmp_path / "mine.json") if marked else "bytes")
    assert all_tokens(tmp_path / "out") == [token for ids in expected for token in ids]
    assert open_prepared(tmp_path / "out").document_ends.tolist() == list(accumulate(map(len, expected)))
    assert (made.documents, made.empty_documents) == (len(expected), texts.count(""))
    sizes = iter(map(len, expected))
    ends = list(accumulate(next(sizes) if text else 0 for text in texts))
    assert made.parts == [(f"in-{n}.txt", ends[n]) for n in range(8)] + [("in-8.jsonl", ends[-1])]


def test_the_start_token_can_be_turned_off(tmp_path, corpus):
    theirs = write_tokenizer(tmp_path / "mine.json")
    plain = [token for text in TEXTS for token in [*theirs.encode(text).ids, 1]]
    theirs.post_processor = processors.TemplateProcessing("<unk> $A", special_tokens=[("<unk>", 0)])
    theirs.save(str(tmp_path / "mine.json"))
    prepare(corpus, tmp_path / "out", tokenizer=str(tmp_path / "mine.json"), start_token=False)
    assert all_tokens(tmp_path / "out") == plain
    assert load_tokenizer(tmp_path / "out").start == ()
    named = f"data.tokenizer={tmp_path / 'mine.json'}"
    assert all_tokens(corpus, named, "data.start_token=false") == plain
    assert all_tokens(corpus, named) == [token for text in TEXTS for token in [*theirs.encode(text).ids, 1]]


def test_token_formats_are_copied_with_the_document_ends_that_they_know(tmp_path, corpus):
    ids = np.arange(60) * 1000
    (tmp_path / "llmc").mkdir()
    write_llmc(tmp_path / "llmc/a.bin", ids[:25])
    write_llmc(tmp_path / "llmc/b.bin", ids[25:])
    write_megatron(tmp_path / "web", [[ids[:10], ids[10:15]], [ids[15:]]], "int32")
    write_mds(tmp_path / "mds", [[(ids,)]], {"tokens": "bytes"})
    ids.astype("<u4").tofile(tmp_path / "bare.tok")
    for name, options, ends in [
        ("llmc", {}, [60]),
        ("web.bin", {}, [15, 60]),
        ("mds", {}, [60]),
        ("bare.tok", {"dtype": "uint32"}, [60]),
    ]:
        made = prepare(tmp_path / name, out := tmp_path / f"out-{name}", **options)
        assert (made.tokenizer, opened(out).tokenizer, all_tokens(out)) == (None, None, ids.tolist())
        assert open_prepared(out).document_ends.tolist() == ends
        assert prepare(tmp_path / name, out, **options) == made
    assert open_prepared(tmp_path / "out-llmc").parts()[1][1:] == (25, 60)
    with pytest.raises(UserError, match="the id 1000, which is outside the vocabulary of 256"):
        prepare([corpus, tmp_path / "mds"], tmp_path / "mixed")


def test_prepared_folders_and_text_are_joined_under_the_folders_tokenizer(tmp_path, corpus):
    write_tokenizer(tmp_path / "mine.json")
    prepare(corpus, tmp_path / "one", tokenizer=str(tmp_path / "mine.json"))
    assert prepare([tmp_path / "one", corpus], tmp_path / "both").documents == 2 * len(TEXTS)
    assert all_tokens(tmp_path / "both") == all_tokens(tmp_path / "one") * 2
    with pytest.raises(UserError, match="differ"):
        prepare(tmp_path / "one", tmp_path / "other", tokenizer="bytes")


def test_an_option_must_apply_to_some_input(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.csv").write_text("body\ntwo")
    with pytest.raises(UserError, match=r"--field does not apply to .*a\.txt"):
        prepare(tmp_path / "a.txt", tmp_path / "out", field="body")
    with pytest.raises(UserError, match="--encoding: there is no text encoding"):
        prepare(tmp_path / "a.txt", tmp_path / "out", encoding="utf-9")
    prepare([tmp_path / "a.txt", tmp_path / "b.csv"], tmp_path / "out", field="body")
    assert bytes(all_tokens(tmp_path / "out")) == b"onetwo"


@pytest.mark.parametrize("hashed_each_time", [0, 2**20])
@pytest.mark.parametrize("name", ["tokens.raw", "document_ends.raw"])
def test_one_changed_byte_is_found_even_with_the_files_time_set_back(
    tmp_path, corpus, monkeypatch, name, hashed_each_time
):
    monkeypatch.setattr(cache, "_ALWAYS_HASHED_BYTES", hashed_each_time)
    prepare(corpus, tmp_path / "out")
    opened(tmp_path / "out")
    change_in_place(tmp_path / "out" / name, 0)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        opened(tmp_path / "out")


def test_a_large_folder_is_hashed_once(tmp_path, corpus, monkeypatch, cached):
    monkeypatch.setattr(cache, "_ALWAYS_HASHED_BYTES", 0)
    prepare(corpus, tmp_path / "out")
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    expected = all_tokens(copy)
    monkeypatch.delattr("hashlib.file_digest")
    assert all_tokens(copy) == all_tokens(tmp_path / "out") == expected


def test_under_bytes_document_ends_are_beside_the_tokens(tmp_path):
    manifest = prepare([write_jsonl(tmp_path / "a.jsonl", ["ab", "", "é", "cde"])], tmp_path / "out")
    assert (manifest.documents, manifest.empty_documents) == (3, 1)
    assert bytes(all_tokens(tmp_path / "out")) == "abécde".encode()
    assert open_prepared(tmp_path / "out").document_ends.tolist() == [2, 4, 7]
    assert "left out 1 empty document" in opened(tmp_path / "a.jsonl").notes[0]


@pytest.mark.parametrize("largest", [256, 65_535, 65_536])
def test_no_id_is_wrapped(tmp_path, largest):
    wide = Tokenizer(models.WordLevel({"a": 0, "z": largest}, "a"))
    wide.pre_tokenizer = pre_tokenizers.Whitespace()
    wide.save(str(tmp_path / "wide.json"))
    (tmp_path / "a.txt").write_text("a z a")
    assert all_tokens(tmp_path / "a.txt", f"data.tokenizer={tmp_path / 'wide.json'}") == [0, largest, 0]


def test_files_folders_and_globs_give_each_file_once_in_order(tmp_path):
    root = tmp_path / "mes données [v2]"
    for name in ("z.txt", "sub/b.txt", "sub/a.txt", "sub/.DS_Store", "é 1.md", "é 2.md"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name + ";", "utf-8")
    inputs = [root / "z.txt", root / "sub", root / "é *.md", root / "*.txt"]
    first = prepare(inputs, root / "sub/sortie é")
    assert bytes(all_tokens(root / "sub/sortie é")).decode() == "z.txt;sub/a.txt;sub/b.txt;é 1.md;é 2.md;"
    with pytest.warns(UserWarning, match="left out .* sortie é/"):
        assert prepare(inputs, root / "sub/sortie é") == first


def test_nothing_is_overwritten(tmp_path, corpus):
    prepare([corpus], tmp_path / "out")
    before = all_tokens(tmp_path / "out")
    with pytest.raises(UserError, match="holds other text"):
        prepare([write_jsonl(corpus, ["other"])], tmp_path / "out")
    assert all_tokens(tmp_path / "out") == before
    with pytest.raises(UserError, match="not an empty folder"):
        prepare([corpus], tmp_path.parent)


def test_a_failure_leaves_nothing_behind(tmp_path, corpus):
    corpus.write_bytes(corpus.read_bytes() + b"{")
    with pytest.raises(UserError, match=r"corpus\.jsonl:6"):
        prepare([corpus], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_newer_format_is_refused(tmp_path, corpus):
    prepare([corpus], tmp_path / "out")
    (tmp_path / "out/prepared.json").write_text(json.dumps({"version": 4}))
    with pytest.raises(UserError, match="format version 4"):
        opened(tmp_path / "out")


def test_a_replaced_tokenizer_is_refused(tmp_path, corpus):
    prepare([corpus], tmp_path / "out")
    write_tokenizer(tmp_path / "out/tokenizer.json")
    with pytest.raises(UserError, match="not the tokenizer that made these tokens"):
        opened(tmp_path / "out")


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_of_each_format_version_still_opens(version):
    data = opened(Path(__file__).parents[1] / f"fixtures/prepared-v{version}")
    stream = data.train[0].stream
    assert data.tokenizer.decode(stream.read(0, stream.length).tolist()) == "the train stops.</s>the café</s>"
    assert stream.document_ends.tolist() == [5, 8]
    assert data.fingerprint == "51a9e9dd129ac6ef"


def test_preparing_a_folder_of_version_1_again_leaves_it_as_it_is(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/start-token-v1/tokens", tmp_path / "tokens")
    corpus, tokenizer = (
        Path(__file__).parents[1] / "fixtures/start-token-v1" / name for name in ("corpus.jsonl", "words")
    )
    assert prepare(corpus, folder, tokenizer=str(tokenizer)).version == 1
    with pytest.raises(UserError, match="holds other text"):
        prepare(write_jsonl(tmp_path / "other.jsonl", ["the train"]), folder, tokenizer=str(tokenizer))


@pytest.mark.parametrize("hashed_each_time", [0, 2**20])
def test_raw_text_is_prepared_once_and_again_when_it_changes(tmp_path, monkeypatch, cached, hashed_each_time):
    monkeypatch.setattr(cache, "_ALWAYS_HASHED_BYTES", hashed_each_time)
    path = tmp_path / "a.txt"
    path.write_text("one text")
    assert bytes(all_tokens(path)) == b"one text"
    (tokens,) = cached.glob("*/tokens.raw")
    written, times = tokens.stat().st_mtime_ns, path.stat()
    assert bytes(all_tokens(shutil.copy(path, tmp_path / "moved.txt"))) == b"one text"
    assert [file.stat().st_mtime_ns for file in cached.glob("*/tokens.raw")] == [written]
    path.write_text("two text")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert bytes(all_tokens(path)) == b"two text"


def test_a_damaged_cache_is_made_again(corpus, cached):
    before = all_tokens(corpus)
    next(cached.glob("*/tokens.raw")).write_bytes(b"cut")
    assert all_tokens(corpus) == before


def test_processes_that_prepare_at_once_get_one_whole_folder(tmp_path, cached):
    corpus = write_jsonl(tmp_path / "a.jsonl", TEXTS * 4000)
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        manifests = list(pool.map(partial(prepare, [corpus]), [tmp_path / "out"] * 3))
    assert manifests[0] == manifests[1] == manifests[2]
    assert bytes(all_tokens(tmp_path / "out")) == "".join(TEXTS * 4000).encode()
