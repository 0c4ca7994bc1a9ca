import itertools

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Split

from turnout.data import words
from turnout.data.tokenizer import HuggingFaceTokenizer
from turnout.data.words import WordCache, word_pattern

AWKWARD = [*"aé線1.'s \n\r\t\x1c\x85\xa0\u180e\u2000\u200b\u3000\u0301", " ", " ", "\n", "<end>"]
GPT_2 = ByteLevel(add_prefix_space=False)
BYTES_ONLY = ByteLevel(add_prefix_space=False, use_regex=False)
FAMILIES = {
    "gpt2": [GPT_2],
    "smollm": [Digits(individual_digits=True), GPT_2],
    "llama3": [Split(Regex(words._LLAMA_3), "isolated"), BYTES_ONLY],
    "qwen2": [Split(Regex(words._QWEN_2), "isolated"), BYTES_ONLY],
}


def texts(count, seed):
    random = np.random.default_rng(seed)
    return ["".join(random.choice(AWKWARD, random.integers(30))) for _ in range(count)]


def trained(steps, normalizer=None, added="<end>"):
    """With enough merges that a cut in a wrong place changes the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizers.Sequence(steps), normalizer
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(texts(500, seed=0), trainer)
    tokenizer.add_special_tokens([added])
    return HuggingFaceTokenizer("trained", tokenizer.to_str(), {})


@pytest.mark.parametrize("family", FAMILIES)
def test_remembered_words_give_exactly_the_tokenizers_ids(monkeypatch, family):
    monkeypatch.setattr(words, "_GENERATION_WORDS", 300)
    monkeypatch.setattr(words, "_BATCHES_BETWEEN_TRIES", 1)
    tokenizer = trained(FAMILIES[family], normalizers.NFC() if family == "qwen2" else None)
    cache = WordCache(tokenizer, word_pattern(tokenizer))
    for seed in itertools.chain(range(8), range(8, 0, -1)):
        batch = texts(150, seed)
        assert [ids.tolist() for ids in cache.encode_batch(batch)] == [tokenizer.encode(text) for text in batch]
    assert len(cache._recent) + len(cache._older) < 2000


def test_a_vocabulary_that_lacks_a_byte_gives_its_own_ids_too():
    tokenizer = Tokenizer(models.BPE({"Ġ": 0, "a": 1, "Ġa": 2}, [("Ġ", "a")]))
    tokenizer.pre_tokenizer = GPT_2
    ours = HuggingFaceTokenizer("partial", tokenizer.to_str(), {})
    (ids,) = WordCache(ours, word_pattern(ours)).encode_batch(["a aa b ab aba a"])
    assert ids.tolist() == tokenizer.encode("a aa b ab aba a").ids


@pytest.mark.parametrize(
    "arguments",
    [
        ([BYTES_ONLY],),
        ([ByteLevel(add_prefix_space=True)],),
        ([Split(Regex(r"\w+ \w+"), "isolated"), BYTES_ONLY],),
        ([GPT_2], normalizers.Strip()),
        ([GPT_2], None, "a s"),
        ([GPT_2], None, AddedToken("<end>", rstrip=True)),
    ],
)
def test_a_tokenizer_that_looks_across_spaces_is_not_cut_into_words(arguments):
    assert word_pattern(trained(*arguments)) is None
