import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout.api import Sampling, UserError, World
from turnout_plugins.partitioners.builders import Orig, Reserved

# What mosaicml-streaming 0.13.0 deals: kind, samples, canonical nodes, ranks, initial nodes, global batch, step, ids.
STREAMING = [
    (Orig, 100, 2, World(2, 2), 2, 12, 1,
     [[0, 2, 4], [1, 3, 5], [50, 52, 54], [51, 53, 55]]),
    (Orig, 101, 4, World(2, 1), 2, 8, 4,
     [[6, 56, 7, 57], [31, 81, 32, 82]]),
    (Orig, 103, 2, World(4, 2), 4, 16, 3,
     [[16, 20], [18, 22], [67, 71], [69, 73], [17, 21], [19, 23], [68, 72], [70, 74]]),
    (Orig, 1000, 64, World(2, 2), 2, 24, 6,
     [[876, 938, 2, 64, 127, 189], [907, 969, 33, 95, 158, 220],
      [891, 954, 17, 80, 142, 205], [922, 985, 48, 111, 173, 236]]),
    (Orig, 97, 1, World(1, 3), 1, 6, 8,
     [[42, 45], [43, 46], [44, 47]]),
    (Reserved, 100, 2, World(2, 2), 2, 12, 2,
     [[6, 8, 10], [7, 9, 11], [56, 58, 60], [57, 59, 61]]),
    (Reserved, 101, 2, World(3, 2), 2, 12, 5,
     [[24, 26], [28, 25], [27, 29], [74, 76], [78, 75], [77, 79]]),
    (Reserved, 1000, 64, World(3, 2), 2, 24, 6,
     [[876, 938, 2, 64], [127, 189, 907, 969], [33, 95, 158, 220],
      [891, 954, 17, 80], [142, 205, 922, 985], [48, 111, 173, 236]]),
    (Reserved, 1000, 2, World(4, 1), 2, 12, 10,
     [[54, 56, 58], [554, 556, 558], [55, 57, 59], [555, 557, 559]]),
    (Reserved, 999, 4, World(6, 1), 2, 24, 12,
     [[66, 565, 67, 566], [68, 567, 69, 568], [70, 569, 71, 570],
      [315, 815, 316, 816], [317, 817, 318, 818], [319, 819, 320, 820]]),
    (Reserved, 500, 2, World(1, 4), 2, 24, 4,
     [[36, 38, 40, 42, 44, 46], [286, 288, 290, 292, 294, 296],
      [37, 39, 41, 43, 45, 47], [287, 289, 291, 293, 295, 297]]),
]  # fmt: skip


def build(kind=Reserved, samples=1000, canonical=2, nodes=1, ranks=1, batch=12, state=None, shuffle=True):
    sampling = Sampling(samples, batch, seed=5, shuffle=shuffle)
    return kind(num_canonical_nodes=canonical).build(sampling, World(nodes, ranks), state or {})


def step_ids(partitioner, step, ranks):
    return sorted(sample for rank in range(ranks) for sample in partitioner.ids(step, rank).tolist())


@pytest.mark.parametrize(("kind", "samples", "canonical", "ranks", "initial", "batch", "step", "ids"), STREAMING)
def test_ids_are_those_of_mosaics_streaming(kind, samples, canonical, ranks, initial, batch, step, ids):
    state = {"initial_nodes": initial}
    partitioner = build(kind, samples, canonical, ranks.nodes, ranks.ranks_per_node, batch, state, shuffle=False)
    assert [partitioner.ids(step, rank).tolist() for rank in range(ranks.size)] == ids


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    samples=st.integers(1, 10**10),
    canonical=st.integers(1, 70),
    nodes=st.integers(1, 6),
    ranks=st.integers(1, 3),
    initial=st.integers(1, 6),
    each=st.integers(1, 4),
    step=st.integers(1, 10**10),
    shuffle=st.booleans(),
)
def test_every_topology_reads_the_same_samples(samples, canonical, nodes, ranks, initial, each, step, shuffle):
    common = {"samples": samples, "canonical": canonical, "batch": nodes * ranks * each, "shuffle": shuffle}
    spread = build(nodes=nodes, ranks=ranks, state={"initial_nodes": initial}, **common)
    assert step_ids(spread, step, nodes * ranks) == step_ids(build(Orig, **common), step, 1)
    assert {len(spread.ids(step, rank)) for rank in range(nodes * ranks)} == {each}


def test_a_resume_in_the_second_epoch_continues_the_order():
    whole = build(samples=10, canonical=1, batch=2)
    resumed = build(samples=10, canonical=1, batch=2, state=whole.state_dict())
    later = [resumed.ids(step, 0).tolist() for step in range(8, 16)]
    assert later == [whole.ids(step, 0).tolist() for step in range(1, 16)][7:]
    assert later[:3] != [whole.ids(step, 0).tolist() for step in range(3, 6)]


def test_four_ranks_then_two_then_three_read_the_same_samples():
    first = build(ranks=4)
    for ranks in (2, 3):
        resumed = build(ranks=ranks, state=first.state_dict())
        assert all(step_ids(resumed, step, ranks) == step_ids(first, step, 4) for step in range(80, 90))


def test_four_nodes_then_one_then_four_repeat_and_lose_nothing():
    state, seen = {}, []
    for nodes, steps in ((4, range(1, 4)), (1, range(4, 11)), (4, range(11, 27))):
        partitioner = build(samples=103, canonical=4, nodes=nodes, batch=4, state=state)
        state = partitioner.state_dict()
        seen += [(step, sample) for step in steps for sample in step_ids(partitioner, step, nodes)]
    # The last step has the epoch's last three samples, and the first of the next.
    assert len({sample for step, sample in seen if step < 26}) == 100
    assert {sample for _, sample in seen} == set(range(103))


def test_reserved_continues_on_three_nodes_where_orig_refuses():
    first = build(nodes=2)
    resumed = build(nodes=3, state=first.state_dict())
    assert step_ids(resumed, 9, 3) == step_ids(first, 9, 2)
    assert resumed.state_dict()["initial_nodes"] == 2
    with pytest.raises(UserError, match=r"work: 1, 2, 4, 6, 12\. With partitioner=reserved"):
        build(Orig, nodes=3, state=first.state_dict())


@pytest.mark.parametrize(("kind", "sizes"), [(Orig, "1, 2, 4, 6, 12"), (Reserved, "1, 2, 3, 4, 6, 12")])
def test_five_nodes_are_refused_with_sizes_that_work(kind, sizes):
    with pytest.raises(UserError, match=f"Node counts that work: {sizes}.*global batch of 10 or 15"):
        build(kind, nodes=5, state=build(nodes=2).state_dict())


def test_an_initial_layout_that_cannot_be_dealt_leaves_the_steps_own_order():
    partitioner = build(nodes=3, batch=9, state={"initial_nodes": 2})
    assert [partitioner.deal(2, rank).tolist() for rank in range(3)] == [[9, 10, 11], [12, 13, 14], [15, 16, 17]]


def test_a_change_of_canonical_nodes_is_refused():
    with pytest.raises(UserError, match="this run has 2, and 4 would change"):
        build(canonical=4, state=build().state_dict())


@pytest.mark.parametrize("shuffle", [False, True])
def test_fewer_samples_than_canonical_nodes_or_than_a_batch_repeat_evenly(shuffle):
    partitioner = build(samples=3, canonical=64, nodes=2, shuffle=shuffle)
    assert step_ids(partitioner, 5, 2) == [0] * 4 + [1] * 4 + [2] * 4
