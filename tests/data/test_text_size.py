from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import turnout
from tests.checkpoints.huggingface.peers import save_peer
from tests.support.data import prose, write_jsonl, write_tokenizer
from turnout.data.text_size import ByteCounter
from turnout.data.tokenizer import load_tokenizer

DOCUMENTS = ["naïve 東京 text", *(" ".join(prose(9, seed).split()) for seed in range(5)), "a<tool>call"]
KINDS = {
    "byte level": (None, pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()),
    "byte level, with a space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()),
    "always a space": (None, pre_tokenizers.Metaspace(), decoders.Metaspace()),
    "a space first": (None, pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()),
    "llama 2": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
        decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("starts", [False, True])
@pytest.mark.parametrize("recorded", [False, True])
def test_counts_the_bytes_that_the_documents_had(tmp_path, kind, starts, recorded):
    theirs = Tokenizer(models.BPE())
    theirs.normalizer, theirs.pre_tokenizer, theirs.decoder = KINDS[kind]
    special = ["</s>", "<s>", "<tool>"]
    theirs.train_from_iterator(
        DOCUMENTS, trainers.BpeTrainer(vocab_size=99, special_tokens=special, show_progress=False)
    )
    theirs.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path).with_start(starts)

    # An end token that the text spells out can be told from a real one only where the ends are recorded.
    documents = [*DOCUMENTS, "a</s>text"] if recorded else DOCUMENTS
    rows = [[0], *([*theirs.encode(text, add_special_tokens=starts).ids, 0] for text in documents)]
    ids, ends = np.concatenate(rows), np.cumsum(list(map(len, rows)))
    stream = SimpleNamespace(read=lambda start, stop: ids[start:stop], document_ends=ends if recorded else None)
    counter = ByteCounter(tokenizer, tokenizer.vocab_size)
    for step in (1, 7, len(ids)):
        parts = pairwise([*range(1, len(ids), step), len(ids)])
        assert sum(counter.count(stream, *part) for part in parts) == len("".join(documents).encode())


def test_counts_the_text_that_a_tokenizer_drops(tmp_path):
    theirs, documents = write_tokenizer(tmp_path / "tokenizer.json", "wordpiece"), ["the   ☃☃☃,\n\nthe", prose(9)]
    save_peer(tmp_path, "llama")
    scored = turnout.evaluate(tmp_path, f"data.val={write_jsonl(tmp_path / 'val.jsonl', documents)}", "device=cpu")
    assert scored.bytes == len("".join(documents).encode()) - len(theirs.encode(documents[0]).tokens[0])
