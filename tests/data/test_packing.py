from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import conversations, labeled, save_chat_tokenizer, write_chats
from tests.support.data import batches_of, opened
from turnout import UserError
from turnout.api import IGNORE, World
from turnout.data.packing import best_fit


@given(st.lists(st.integers(1, 20), max_size=60))
def test_best_fit_fills_the_rows_that_a_search_of_all_rows_does(lengths):
    loads = []
    for length in sorted(lengths, reverse=True):
        if (row := max((load for load in loads if load + length <= 20), default=None)) is None:
            loads.append(length)
        else:
            loads[loads.index(row)] += length
    rows = best_fit(np.array(lengths, np.int64), 20)
    assert sorted(np.bincount(rows, lengths).tolist()) == sorted(loads)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder, chats = tmp_path_factory.mktemp("chats"), conversations(400)
    tokenizer = save_chat_tokenizer(folder)
    return (
        write_chats(folder / "chats.jsonl", chats),
        f"data.tokenizer={folder}",
        [labeled(tokenizer, c) for c in chats],
    )


def pieces(batches):
    """The tokens and labels of each stretch whose positions count from 0, without the padding."""
    found = Counter()
    for batch in batches:
        assert torch.equal(batch.positions + batch.starts, torch.arange(batch.tokens.shape[1]).expand_as(batch.tokens))
        cuts = (batch.positions.flatten() == 0).nonzero()[1:, 0]
        for tokens, labels in zip(*(x.flatten().tensor_split(cuts) for x in (batch.tokens, batch.labels)), strict=True):
            if (labels != IGNORE).any():
                found[tuple(tokens.tolist()), tuple(labels.tolist())] += 1
    return found


def expected(chats, length, everything=False):
    shifted = (
        (ids[:length], [*(x if has or everything else IGNORE for x, has in zip(ids, on, strict=True))][1:length])
        for ids, on in chats
    )
    return Counter((tuple(ids), (*labels, IGNORE)) for ids, labels in shifted if set(labels) != {IGNORE})


@pytest.mark.parametrize(("length", "loss_on"), [(512, "assistant"), (64, "assistant"), (64, "all")])
def test_each_epoch_has_each_conversation_once_on_any_ranks(chats, length, loss_on):
    path, tokenizer, reference = chats
    data = opened(path, tokenizer, "train.epochs=2", "train.global_batch=14", f"data.loss_on={loss_on}", seq_len=length)
    steps = range(1, -(-2 * data.samples // 14) + 1)
    once = expected(reference, length, loss_on == "all")
    assert pieces(batches_of(data, steps)) == once + once
    assert sum((pieces(batches_of(data, steps, World(1, 2, rank))) for rank in (0, 1)), Counter()) == once + once
    assert data.train[0].labels == sum(count * sum(x != IGNORE for x in labels) for (_, labels), count in once.items())
    cut = sum(len(ids) > length for ids, _ in reference)
    assert (f" {cut} of them are longer" in data.notes[0]) == (length == 64)


def test_rows_are_nearly_full(chats):
    path, tokenizer, reference = chats
    assert sum(len(ids) for ids, _ in reference) > 0.97 * 512 * opened(path, tokenizer, seq_len=512).samples


def test_val_fraction_holds_out_whole_conversations(chats):
    path, tokenizer, reference = chats
    data = opened(path, tokenizer, "data.val_fraction=0.05", seq_len=512)
    assert data.train[0].stop == data.validation[0].start == sum(len(ids) for ids, _ in reference[:380])
    assert data.validation_tokens == sum(sum(on) for _, on in reference[380:])


def test_long_text_among_conversations_is_never_cut_short(tmp_path, chats):
    (tmp_path / "a.txt").write_text("the train takes a turnout. " * 100)
    write_chats(tmp_path / "b.jsonl", [[{"role": "user", "content": "no answer"}]])
    data = opened(tmp_path, chats[1], "train.epochs=1", "train.global_batch=1", "data.shuffle=false", seq_len=32)
    labels = torch.cat([batch.labels.flatten() for batch in batches_of(data, range(1, data.samples + 1))])
    stream = data.train[0].stream
    assert labels[labels != IGNORE].tolist() == stream.read(1, stream.document_ends[0]).tolist()


def test_data_with_no_token_to_train_on_is_refused(tmp_path, chats):
    path = write_chats(tmp_path / "b.jsonl", [[{"role": "user", "content": "no answer"}]] * 3)
    with pytest.raises(UserError, match="no token to train on"):
        opened(path, chats[1], seq_len=64)
    assert opened(path, chats[1], "data.loss_on=all", seq_len=64).samples == 1
