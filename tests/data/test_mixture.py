import numpy as np
import pytest

from tests.support.data import batches_of, opened, write_npy
from turnout.base.hardware import World

SIZES = (7, 100, 31)


@pytest.fixture
def mix(tmp_path):
    """Opens three sources, in which a token is 1000 times its source's number plus its offset."""
    paths = [write_npy(tmp_path / f"{n}.npy", 1000 * n + np.arange(size + 1)) for n, size in enumerate(SIZES)]

    def open_with(weights, *overrides):
        sources = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
        return opened(sources, *overrides, seq_len=1)

    return open_with


def drawn(data, steps, ranks=None):
    return np.stack([batch.tokens[:, 0] for batch in batches_of(data, steps, ranks)])


@pytest.mark.parametrize("weights", [(1, 1, 1), (0.7, 0.05, 0.25), (np.pi, np.e, 0.01)])
@pytest.mark.parametrize("first", [1, 10**10])
def test_every_stretch_of_the_run_follows_the_weights(mix, weights, first):
    sources = drawn(mix(weights), range(first, first + 100)).ravel() // 1000
    expected = np.arange(1, 1201)[:, None] * np.array(weights) / sum(weights)
    assert np.abs(np.cumsum(sources[:, None] == np.arange(3), axis=0) - expected).max() < 2


def test_no_sample_comes_twice_before_all_of_its_source_has_come_once(mix):
    tokens = drawn(mix((5, 2, 3)), range(1, 101)).ravel()
    for source, size in enumerate(SIZES):
        first, second = (tokens[tokens // 1000 == source] % 1000)[: 2 * size].reshape(2, size).tolist()
        assert sorted(first) == sorted(second) == list(range(size))
        assert first != second


def test_without_weights_an_epoch_has_each_sample_once(mix):
    tokens = drawn(mix((None,) * 3), range(1, 13)).ravel()[: sum(SIZES)]
    assert sorted(tokens) == [1000 * source + index for source, size in enumerate(SIZES) for index in range(size)]


def test_a_mixture_is_the_same_on_every_topology(mix):
    data, steps = mix((0.2, 0.5, 0.3), "partitioner.num_canonical_nodes=2"), range(40, 50)
    for nodes, ranks in ((2, 2), (3, 1)):
        parts = [drawn(data, steps, World(nodes, ranks, rank)) for rank in range(nodes * ranks)]
        assert np.array_equal(np.sort(np.hstack(parts)), np.sort(drawn(data, steps)))
    assert data.partitioner(World(3), data.partitioner(World(2), {}).state_dict()).state_dict()["initial_nodes"] == 2
