from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout_plugins.partitioners.order import BLOCKS_PER_WINDOW, MAX_BLOCK, Order

quick = settings(max_examples=80, deadline=None, derandomize=True)


@quick
@given(st.integers(1, 6000), st.integers(1, 70), st.none() | st.integers(0, 2**63 - 1), st.integers(0, 2**40))
def test_an_epoch_has_each_sample_once(samples, canonical, seed, epoch):
    ids = Order(samples, canonical, seed)(epoch * samples + np.arange(samples))
    assert np.array_equal(np.sort(ids), np.arange(samples))


def test_an_epoch_of_several_windows_has_each_sample_once():
    samples = 2 * MAX_BLOCK * BLOCKS_PER_WINDOW + 12_345
    assert np.array_equal(np.sort(Order(samples, 2, 1)(np.arange(samples))), np.arange(samples))


@quick
@given(st.integers(1, 200), st.integers(1, 70))
def test_unshuffled_order_takes_from_each_canonical_node_in_turn(samples, canonical):
    owned = [range(node * samples // canonical, (node + 1) * samples // canonical) for node in range(canonical)]
    expected = [ids[turn] for turn in range(samples) for ids in owned if turn < len(ids)]
    assert Order(samples, canonical, None)(np.arange(2 * samples)).tolist() == expected * 2


def test_each_epoch_and_seed_has_its_own_order():
    epochs = np.concatenate([Order(1000, 4, seed)(np.arange(2000)).reshape(2, -1) for seed in (1, 2, 2**32 + 1)])
    assert np.abs(np.corrcoef([*epochs, np.arange(1000)]) - np.eye(7)).max() < 0.12


@pytest.mark.parametrize("canonical", [1, 2])
def test_small_data_gets_every_order_about_equally_often(canonical):
    counts = Counter(map(tuple, Order(4, canonical, 9)(np.arange(4 * 24_000)).reshape(-1, 4).tolist()))
    assert len(counts) == 24
    assert min(counts.values()) > 870 and max(counts.values()) < 1130


def test_a_canonical_node_reads_few_blocks_at_a_time_from_all_over_the_data():
    samples, canonical = 10**10, 4
    ids = Order(samples, canonical, 3)(np.arange(80_000)).reshape(-1, canonical).T
    # A block straddles two aligned ones.
    assert all(BLOCKS_PER_WINDOW <= len(np.unique(own // MAX_BLOCK)) <= 2 * BLOCKS_PER_WINDOW + 2 for own in ids)
    assert all(len(np.unique(own * 10 // samples)) == 10 for own in ids)
    assert np.mean(np.abs(np.diff(ids)) < MAX_BLOCK) < 0.01


def test_the_order_that_saved_runs_depend_on_is_unchanged():
    assert Order(1000, 2, 17)(np.arange(998, 1002)).tolist() == [962, 372, 64, 741]
    assert Order(10**10, 64, 17)(np.arange(3 * 10**10, 3 * 10**10 + 3)).tolist() == [7667518921, 7222916850, 9206917630]
