import json
import random

import pytest
import tokenizers

from tests.support.data import prose, write_tokenizer
from turnout import UserError
from turnout.data import encoding
from turnout.data.tokenizer import load_tokenizer

TEXT = prose(60, seed=4)


@pytest.fixture(params=["bytes", "byte_level", "sentencepiece"])
def lossless(request, tmp_path):
    if request.param == "bytes":
        return load_tokenizer("bytes")
    write_tokenizer(tmp_path / "mine.json", request.param)
    return load_tokenizer(tmp_path / "mine.json")


def test_streamed_text_comes_in_whole_characters_and_keeps_its_spaces(lossless):
    prompt, ids = lossless.encode("the"), lossless.encode("the " + TEXT)
    assert lossless.decode(ids) == "the " + TEXT
    prompt = ids[: len(prompt)]
    pieces = list(lossless.decode_stream(iter(ids[len(prompt) :]), after=prompt))
    assert lossless.decode(prompt) + "".join(pieces) == "the " + TEXT
    assert len(pieces) > 20


def test_token_bytes_add_up_to_the_text(lossless):
    # SentencePiece puts a space before a text.
    extra = lossless.definition.count('"Prepend"')
    assert lossless.token_bytes()[lossless.encode(TEXT)].sum() == len(TEXT.encode()) + extra


def test_a_saved_tokenizer_loads_here_and_in_hugging_faces_library(lossless, tmp_path):
    lossless.save(tmp_path / "saved")
    loaded = load_tokenizer(tmp_path / "saved")
    assert (loaded.fingerprint, loaded.end_of_document) == (lossless.fingerprint, lossless.end_of_document)
    assert loaded.name in ("bytes", "mine.json")
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "saved/tokenizer.json"))
    text = TEXT + "".join(map(chr, range(0x250))) * (lossless.name == "bytes")
    assert theirs.encode(text).ids == loaded.encode(text) == lossless.encode(text)


def test_truncation_padding_and_dropout_in_the_file_do_not_reach_the_corpus(tmp_path):
    theirs = write_tokenizer(tmp_path / "tokenizer.json")
    expected = theirs.encode(TEXT).ids
    theirs.enable_truncation(8)
    theirs.enable_padding(length=1000)
    theirs.model.dropout = 0.9
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode(TEXT) == expected


def test_the_configured_eos_token_ends_documents(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json")
    assert load_tokenizer(tmp_path).end_of_document == 1
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<unk>"}}))
    assert load_tokenizer(tmp_path).end_of_document == 0


def test_a_start_token_and_a_chat_template_are_saved_and_never_part_of_a_text(tmp_path):
    theirs = write_tokenizer(tmp_path / "tokenizer.json")
    plain = theirs.encode(TEXT).ids
    theirs.post_processor = tokenizers.processors.TemplateProcessing("<unk> $A <unk>", special_tokens=[("<unk>", 0)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    load_tokenizer(tmp_path).save(tmp_path / "saved")
    loaded = load_tokenizer(tmp_path / "saved")
    assert (loaded.start, loaded.config["chat_template"], loaded.encode(TEXT)) == ((0,), "{{ messages }}", plain)


def test_a_damaged_tokenizer_is_reported_by_its_file(tmp_path):
    load_tokenizer("bytes").save(tmp_path / "saved")
    (tmp_path / "saved/tokenizer.json").write_text("{")
    with pytest.raises(UserError, match=r"saved/tokenizer\.json is not a Hugging Face"):
        load_tokenizer(tmp_path / "saved")


def test_what_is_not_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    messages = {"vocab.json": "is not a Hugging Face tokenizer", "lost.json": "does not exist", "": "has no tokenizer"}
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            load_tokenizer(str(tmp_path / name))


def test_a_start_token_stays_turned_off_and_is_off_in_the_files_of_format_1(tmp_path):
    theirs = write_tokenizer(tmp_path / "tokenizer.json")
    theirs.post_processor = tokenizers.processors.TemplateProcessing("<unk> $A", special_tokens=[("<unk>", 0)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    on = load_tokenizer(tmp_path)
    on.with_start(False).save(tmp_path / "off")
    off = load_tokenizer(tmp_path / "off")
    assert (on.start, off.start, off.start_id, off.with_start(True).identity) == ((0,), (), 0, on.identity)
    assert off.identity != on.identity

    # Format 1 kept the name of a special token that the vocabulary lacked, and did not add the token.
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"turnout_name": "old", "pad_token": "<pad>"}))
    load_tokenizer(tmp_path).save(tmp_path / "resumed")
    for old in map(load_tokenizer, (tmp_path, tmp_path / "resumed")):
        assert (old.start, old.fingerprint, old.definition) == ((), on.fingerprint, on.definition)


def encode_in_pieces(text, tokenizer, monkeypatch):
    """The ids of one document, and the number of pieces that it was cut into."""
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 200)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 1)
    fragments = [*((text[start : start + 700], False) for start in range(0, len(text), 700)), ("", True)]
    runs = list(encoding.encode_documents(fragments, tokenizer))
    assert [ends.tolist() for _, ends in runs] == [[]] * (len(runs) - 1) + [[len(runs[-1][0])]]
    return [token for ids, _ in runs for token in ids.tolist()], len(runs)


@pytest.mark.parametrize("family", ["byte_level", "sentencepiece", "wordpiece"])
@pytest.mark.parametrize("separator", [" ", "\n", ","])
def test_a_long_document_gives_the_tokens_that_it_would_give_whole(tmp_path, monkeypatch, family, separator):
    theirs, text = write_tokenizer(tmp_path / "tokenizer.json", family), prose(3000, seed=1).replace(" ", separator)
    ids, pieces = encode_in_pieces(text, load_tokenizer(tmp_path), monkeypatch)
    assert ids == theirs.encode(text).ids
    assert pieces > 40


SPLITTERS = {
    "none": None,
    "spaces": tokenizers.pre_tokenizers.Metaspace(),
    "digits from the left": tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}|\s+(?!\S)"), "isolated"),
    "digits from the right": tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}(?=(\d{3})*\b)"), "isolated"),
}


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize("model", ["BPE", "Unigram"])
def test_long_runs_of_one_kind_of_character_keep_their_tokens(tmp_path, monkeypatch, splitter, model):
    chance = random.Random(0)

    def runs(count, lengths):
        kinds = chance.choices(["a", "0", "012", " ", "\n", "."], k=count)
        return "".join("".join(chance.choices(kind, k=chance.choice(lengths))) for kind in kinds)

    theirs = tokenizers.Tokenizer(getattr(tokenizers.models, model)())
    theirs.pre_tokenizer = SPLITTERS[splitter]
    trainer = getattr(tokenizers.trainers, f"{model.replace('BPE', 'Bpe')}Trainer")(vocab_size=120, show_progress=False)
    theirs.train_from_iterator([runs(9, range(1, 9)) for _ in range(200)], trainer)
    theirs.save(str(tmp_path / "tokenizer.json"))
    text = runs(400, [1, 2, 3, 5, 63, 64, 65, 131, 700, 1502])
    ids, pieces = encode_in_pieces(text, load_tokenizer(tmp_path), monkeypatch)
    assert ids == theirs.encode(text).ids
    assert (pieces > 10) == (model == "BPE" or splitter == "spaces")
