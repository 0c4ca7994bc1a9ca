import threading
from itertools import islice

import numpy as np
import pytest
import torch

from tests.support.data import CPU, batches_of, opened, prose, write_jsonl, write_npy, write_tokenizer
from turnout import UserError
from turnout.base.hardware import World
from turnout.contracts.batch import IGNORE
from turnout.data import corpus, loader
from turnout.data.loader import validation_batches
from turnout.model.random import sample_keys


@pytest.fixture
def counting(tmp_path):
    """Each token is its own offset."""
    return write_npy(tmp_path / "counting.npy", np.arange(203))


@pytest.mark.parametrize("tokens_per_read", [1, 100, 2**17])
def test_each_step_gets_the_partitioners_samples_and_their_keys(counting, monkeypatch, tokens_per_read):
    monkeypatch.setattr(loader, "_TOKENS_PER_READ", tokens_per_read)
    monkeypatch.setattr(loader, "_SAMPLES_ORDERED_AT_ONCE", 30)
    data, ranks, steps = opened(counting), World(1, 2, rank=1), range(3, 20)
    partitioner = data.partitioner(ranks, {})
    for step, batch in zip(steps, batches_of(data, steps, ranks), strict=True):
        assert np.array_equal(batch.tokens, 4 * partitioner.ids(step, 1)[:, None] + np.arange(4))
        assert torch.equal(batch.labels, batch.tokens + 1)
        assert np.array_equal(batch.keys, sample_keys(3, partitioner.deal(step, 1)))
        assert batch.starts is None
        assert all(part.is_contiguous() and part.dtype == torch.int64 for part in (batch.tokens, batch.labels))


def test_a_bad_id_in_a_file_too_large_to_scan_stops_at_its_own_step(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_SCANNED_TOKENS", 100)
    ids = np.zeros(10**6)
    ids[2002] = 9
    batches = batches_of(opened(write_npy(tmp_path / "a.npy", ids), "data.shuffle=false", vocab_size=9), range(1, 99))
    assert len(list(islice(batches, 2002 // 48))) == 41
    with pytest.raises(UserError, match=r"a\.npy, token 2,002: the id 9 is outside the vocabulary of 9"):
        next(batches)


def test_leaving_early_leaves_no_thread(counting):
    batches = batches_of(opened(counting), range(1, 10**10))
    next(batches)
    assert any(thread.name.startswith("turnout-loader") for thread in threading.enumerate())
    batches.close()
    assert not any(thread.name.startswith("turnout-loader") for thread in threading.enumerate())


@pytest.mark.parametrize("seq_len", [1, 4, 7, 150])
@pytest.mark.parametrize(("ranks", "size"), [(1, 5), (3, 4), (7, 100)])
def test_validation_scores_every_token_once_in_equal_batches(tmp_path, counting, seq_len, ranks, size):
    second = write_npy(tmp_path / "second.npy", np.arange(300, 329))
    data = opened(counting, f"data.val=[{counting}, {second}]", seq_len=seq_len)
    shares = [list(validation_batches(data, ranks=World(1, ranks, r), size=size, device=CPU)) for r in range(ranks)]
    (sizes,) = {tuple(map(len, share)) for share in shares}
    assert max(sizes) <= size
    tokens, labels = (torch.cat([getattr(b, part) for s in shares for b in s]) for part in ("tokens", "labels"))
    real = labels != IGNORE
    assert sorted(labels[real].tolist()) == [*range(1, 203), *range(301, 329)]
    assert real.sum() == data.validation_tokens
    assert torch.equal(tokens[real] + 1, labels[real]) and tokens.min() >= 0


def test_val_fraction_is_a_tail_that_training_never_sees(counting):
    data = opened(counting, "data.val_fraction=0.1")
    assert max(batch.labels.max() for batch in batches_of(data, range(1, 9))) == 180
    (batch,) = validation_batches(data, ranks=World(), size=9, device=CPU)
    assert batch.labels[batch.labels != IGNORE].tolist() == list(range(184, 203))


@pytest.mark.parametrize("marked_by", ["stored ends", "the tokenizer's id", "a given id"])
def test_each_token_knows_where_its_document_starts(tmp_path, marked_by):
    texts = [prose(words, seed=words) for words in (1, 9, 2, 1, 30, 3, 1, 1, 12, 2, 5)]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    overrides, documents = [], [list(text.encode()) for text in texts]
    if marked_by != "stored ends":
        theirs = write_tokenizer(tmp_path / "tokenizer.json")
        documents = [[*theirs.encode(text).ids, 1] for text in texts]
        path = write_npy(tmp_path / "a.npy", np.concatenate(documents))
        overrides = ["data.end_of_document=1" if marked_by == "a given id" else f"data.tokenizer={tmp_path}"]
    data = opened(
        path, "data.mask_documents=true", "data.shuffle=false", "data.val_fraction=0.3", *overrides, seq_len=8
    )
    lengths = list(map(len, documents))
    start_of = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)

    (training,) = batches_of(data, range(1, 2))
    (validation,) = validation_batches(data, ranks=World(), size=99, device=CPU)
    for batch, span in ((training, data.train[0]), (validation, data.validation[0])):
        assert batch.starts.any() and (batch.starts.diff() >= 0).all()
        for row in range(min(len(batch), span.samples + (batch is validation))):
            offset, real = span.start + 8 * row, int((batch.labels[row] != IGNORE).sum())
            assert batch.starts[row, :real].tolist() == (start_of[offset : offset + real] - offset).clip(0).tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_on_a_gpu_equal_those_on_the_cpu(counting, monkeypatch):
    monkeypatch.setattr(loader, "_TOKENS_PER_READ", 100)
    data, steps = opened(counting), range(1, 200)
    for here, there in zip(
        batches_of(data, steps), batches_of(data, steps, device=torch.device("cuda", 0)), strict=True
    ):
        assert there.tokens.is_cuda
        assert torch.equal(here.labels, there.labels.cpu()) and torch.equal(here.keys, there.keys.cpu())
