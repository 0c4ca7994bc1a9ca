"""A tokenizer's files, read as Transformers reads them."""

import json

import pytest
import tokenizers
import transformers

from tests.support.data import prose, write_tokenizer
from turnout import UserError
from turnout.data.tokenizer import load_tokenizer

TEXTS = [prose(20), " the <think> a<|tool|> the<pad>the  <|stop|> the<|endoftext|>the", "the"]
ADDED = {"320": {"content": "<|tool|>", "special": True}, "321": {"content": "<think>", "lstrip": True}}
FILES = {
    "added tokens": {"tokenizer_config": {"added_tokens_decoder": ADDED, "eos_token": "<|tool|>"}},
    "changed flags": {
        "tokenizer_config": {
            "added_tokens_decoder": {"0": {"content": "<unk>", "special": True, "rstrip": True}},
            "eos_token": "<|endoftext|>",
        }
    },
    "new special tokens": {
        "tokenizer_config": {"pad_token": "<pad>", "eos_token": "<|stop|>", "additional_special_tokens": ["<think>"]}
    },
    "version 5": {"tokenizer_config": {"eos_token": "<unk>", "extra_special_tokens": ["<think>", "<pad>"]}},
    "the map wins": {
        "tokenizer_config": {"eos_token": "<unk>"},
        "special_tokens_map": {"eos_token": {"content": "<|stop|>", "lstrip": True}, "pad_token": "<pad>"},
    },
    "the map loses": {
        "tokenizer_config": {"added_tokens_decoder": ADDED, "eos_token": "<unk>"},
        "special_tokens_map": {"eos_token": "<|tool|>"},
    },
    "added_tokens.json": {"tokenizer_config": {"eos_token": "<unk>"}, "added_tokens": {"<pad>": 321, "<think>": 320}},
    "split special tokens": {"tokenizer_config": {"eos_token": "<|endoftext|>", "split_special_tokens": True}},
    "the class's tokens": {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}},
    "add_bos_token alone": {"tokenizer_config": {"eos_token": "<unk>", "bos_token": "<unk>", "add_bos_token": True}},
}


def write_files(folder, files):
    for name, content in files.items():
        generic = {"tokenizer_class": "PreTrainedTokenizerFast"} if name == "tokenizer_config" else {}
        (folder / f"{name}.json").write_text(json.dumps(generic | content))


def assert_same_as_transformers(folder):
    """As it is read, as it is read back from a checkpoint, and as Transformers reads its export."""
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), load_tokenizer(folder)
    expected = [theirs.encode(text) for text in TEXTS]
    ours.save(folder / "saved")
    for each in (ours, load_tokenizer(folder / "saved")):
        assert [[*each.start, *each.encode(text)] for text in TEXTS] == expected
        assert (each.end_of_document, each.vocabulary()) == (theirs.eos_token_id, theirs.get_vocab())
        assert each.identity == ours.identity
    again = transformers.AutoTokenizer.from_pretrained(folder / "saved")
    assert [again.encode(text) for text in TEXTS] == expected
    assert (again.special_tokens_map, again.chat_template) == (theirs.special_tokens_map, theirs.chat_template)


@pytest.mark.parametrize("files", FILES.values(), ids=FILES)
def test_gives_the_ids_that_transformers_gives(tmp_path, files):
    write_tokenizer(tmp_path / "tokenizer.json")
    write_files(tmp_path, files)
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llamas_options_decide_where_a_space_is_added(tmp_path, options):
    theirs = write_tokenizer(tmp_path / "tokenizer.json", "sentencepiece")
    theirs.model.byte_fallback = True
    theirs.post_processor = tokenizers.processors.TemplateProcessing("<unk> $A", special_tokens=[("<unk>", 0)])
    parts = json.loads(theirs.to_str())
    parts["model"]["vocab"] |= {f"<0x{byte:02X}>": theirs.get_vocab_size() + byte for byte in range(256)}
    tokens = {"bos_token": "<unk>", "eos_token": "<|endoftext|>"}
    write_files(
        tmp_path, {"tokenizer": parts, "tokenizer_config": {"tokenizer_class": "LlamaTokenizer"} | tokens | options}
    )
    assert_same_as_transformers(tmp_path)


def regex(pattern):
    return {"type": "Split", "pattern": {"Regex": {"pattern": pattern, "syntax": "fancy_regex"}}}


WORDS = regex(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")
MARKS = {"type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext", "invert": False}
SPACES = {"type": "Metaspace", "prepend": "always", "replacement": "▁", "whitespace_match": "only_space"}
split = tokenizers.pre_tokenizers
AS_1_0_SAVES_THEM = [
    ("byte_level", split.ByteLevel(add_prefix_space=False), None, WORDS),
    ("byte_level", split.ByteLevel(add_prefix_space=True), {"type": "PrefixSpace"}, WORDS),
    (
        "byte_level",
        split.Sequence([split.Split(tokenizers.Regex(".{3}"), "isolated"), split.ByteLevel(False, use_regex=False)]),
        None,
        {"type": "Sequence", "pretokenizers": [regex(".{3}")]},
    ),
    ("sentencepiece", split.Metaspace(prepend_scheme="first", split=False), SPACES | {"prepend": "first"}, None),
    (
        "sentencepiece",
        split.Sequence([split.WhitespaceSplit(), split.Metaspace()]),
        SPACES | {"whitespace_match": "any_unicode"},
        MARKS,
    ),
]


@pytest.mark.parametrize(("family", "older", "spaces", "splitter"), AS_1_0_SAVES_THEM)
def test_reads_the_format_that_tokenizers_1_0_saves(tmp_path, family, older, spaces, splitter):
    theirs = write_tokenizer(tmp_path / "tokenizer.json", family)
    theirs.normalizer, theirs.pre_tokenizer = None, older
    parts = json.loads(theirs.to_str()) | {"version": "2.0", "piece_normalizer": spaces, "pre_tokenizer": splitter}
    parts["model"]["byte_level"] = family == "byte_level"
    single = [{"ids": [0]}, {"seq": "A"}]
    parts["post_processor"] = {"type": "TemplateProcessing", "single": single, "pair": [*single, {"seq": "B"}]}
    write_files(tmp_path, {"tokenizer": parts})
    load_tokenizer(tmp_path).save(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert [saved.encode(text) for text in TEXTS] == [[0, *theirs.encode(text).ids] for text in TEXTS]


def test_every_chat_template_is_kept(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json")
    write_files(tmp_path, {"tokenizer_config": {"eos_token": "<unk>", "chat_template": "stale"}})
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize(
    "config",
    [{"added_tokens_decoder": {"x": {}}}, {"added_tokens_decoder": [1]}, {"eos_token": [1]}, {"pad_token": {"a": 1}}],
)
def test_a_damaged_config_is_reported(tmp_path, config):
    write_tokenizer(tmp_path / "tokenizer.json")
    write_files(tmp_path, {"tokenizer_config": config})
    with pytest.raises(UserError, match=r"tokenizer_config\.json beside it is damaged"):
        load_tokenizer(tmp_path)
