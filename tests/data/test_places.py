"""What a branch reads, against the set of tokens that was read before it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import opened, write_npy
from turnout.base.hardware import World
from turnout.data import recut
from turnout.data.loader import read_samples
from turnout.data.places import Bookmark

LENGTH = 2401


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Three sources, in which a token is `LENGTH` times its source's number plus its offset."""
    folder = tmp_path_factory.mktemp("sources")
    return [write_npy(folder / f"{n}.npy", LENGTH * n + np.arange(LENGTH)) for n in range(3)]


def read(sources, start, steps, *overrides, batch=4, seq_len=4):
    """The tokens of each sample of some more steps, the bookmark after them, and the notes."""
    data = replace(opened(sources, f"train.global_batch={batch}", *overrides, seq_len=seq_len), start=start)
    mixture, last = data.partitioner(World(), {}), start.step + steps
    ids = np.concatenate([mixture.ids(step, 0) for step in range(start.step + 1, last + 1)])
    return read_samples(data, ids)["windows"][:, :-1], data.reading.bookmark(last), [*data.reading.notes(mixture, last)]


@given(st.lists(st.tuples(st.permutations(range(3)), st.integers(1, 3), st.integers(1, 9)), min_size=2, max_size=4))
def test_through_any_mixes_and_batches_each_source_keeps_to_its_epochs(paths, legs):
    start, firsts = Bookmark(), []
    for order, count, batch in legs:
        sources = [{"path": paths[number], "weight": 1 + place} for place, number in enumerate(order[:count])]
        rows, start, _ = read(sources, start, 9, batch=batch, seq_len=100)
        firsts += rows[:, 0].tolist()
    for number in range(3):
        own = [token for token in firsts if token // LENGTH == number]
        assert all(len(set(epoch := own[n : n + 24])) == len(epoch) for n in range(0, len(own), 24))


@pytest.mark.parametrize("stretch", [recut.STRETCH, 70])
@pytest.mark.parametrize("seq_len", [1, 2])
def test_shorter_samples_finish_the_epoch_exactly_and_begin_the_next(paths, monkeypatch, seq_len, stretch):
    monkeypatch.setattr(recut, "STRETCH", stretch)
    before, start, _ = read(paths[0], Bookmark(), 50)
    middle, start, _ = read(paths[0], start, 20, batch=10, seq_len=2)
    after = read(paths[0], start, 360 // seq_len, batch=10, seq_len=seq_len)[0].ravel()
    first, second = np.concatenate([before.ravel(), middle.ravel(), after]).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(LENGTH - 1))


@pytest.mark.parametrize("seq_len", [3, 6, 8, 16])
@pytest.mark.parametrize("shuffle", ["data.shuffle=true", "data.shuffle=false"])
def test_other_samples_come_least_seen_first_and_the_note_gives_the_repeat(paths, seq_len, shuffle):
    before, start, _ = read(paths[0], Bookmark(), 45, shuffle)
    after, _, (note,) = read(paths[0], start, 1400 // (4 * seq_len), shuffle, seq_len=seq_len)
    seen = np.isin(after, before).sum(axis=1)
    wholly_unseen = ~np.isin(np.arange(LENGTH - 1).reshape(-1, seq_len), before).any(axis=1)
    assert (seen == 0).sum() == min(len(after), wholly_unseen.sum())
    assert list(seen) == sorted(seen) and len(np.unique(after)) == after.size
    assert re.search(r"up to (\d+) of its next ([\d,]+) tokens", note).groups() == (str(seen.sum()), f"{after.size:,}")


def test_longer_samples_never_come_twice_across_stretches(paths, monkeypatch):
    monkeypatch.setattr(recut, "STRETCH", 70)
    start = read(paths[0], Bookmark(), 15)[1]
    whole = read(paths[0], start, 40, seq_len=12)[0]
    assert len(np.unique(whole)) == whole.size
    later = read(paths[0], start, 25, seq_len=12)[1]
    assert np.array_equal(read(paths[0], later, 15, seq_len=12)[0], whole[100:])
