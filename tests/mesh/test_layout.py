"""The arithmetic of layouts, for clusters that are not here."""

import math
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.support.models import small_shape
from turnout.api import UserError, World
from turnout_plugins.blocks.standard import Standard
from turnout_plugins.mesh.builder import FSDP

SHAPE = small_shape(n_layers=4)
SPLIT = Standard().split(SHAPE)


def layout(world, shape=SHAPE, split=SPLIT, **options):
    return FSDP(**options).layout(world, shape, split)


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({}, (1, 1, 32, 1, 1)),
        ({"dp_replicate": 4}, (1, 4, 8, 1, 1)),
        ({"pp": 2, "cp": 2, "tp": 4}, (2, 1, 2, 2, 4)),
        ({"dp_replicate": "auto", "dp_shard": 1}, (1, 32, 1, 1, 1)),
        ({"dp_replicate": "auto", "tp": 2}, (1, 4, 4, 1, 2)),
    ],
)
def test_auto_takes_the_ranks_that_are_left(options, axes):
    found = layout(World(4, 8), **options)
    assert found.axes == dict(zip(("pp", "dp_replicate", "dp_shard", "cp", "tp"), axes, strict=True))
    assert found.parameter_shards == axes[2] * axes[3]


@pytest.mark.parametrize(
    ("world", "options", "data"),
    [
        (World(4, 8, 31), {}, World(4, 8, 31)),
        (World(4, 8, 13), {"tp": 2, "cp": 2}, World(4, 2, 3)),
        (World(4, 2, 5), {"cp": 4}, World(2, 1, 1)),
        (World(4, 3, 7), {"cp": 2}, World(2, 3, 3)),
        (World(4, 2, 6), {"pp": 2}, World(2, 2, 2)),
        (World(3, 4, 7), {"pp": 2}, World(1, 6, 1)),
    ],
)
def test_hosts_that_share_samples_are_one_node(world, options, data):
    assert layout(world, **options).data == data


sizes = st.integers(1, 4)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(pp=sizes, data=sizes, cp=sizes, tp=st.sampled_from([1, 2, 4]), choose=st.data())
def test_each_data_rank_has_equally_many_ranks_and_no_host_serves_two_nodes(pp, data, cp, tp, choose):
    size = pp * data * cp * tp
    local = choose.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    places = [layout(World(size // local, local, rank), pp=pp, cp=cp, tp=tp).data for rank in range(size)]
    assert sorted(place.rank for place in places) == sorted(list(range(data)) * (size // data))
    assert {place.size for place in places} == {data}
    for host in range(0, size, local):
        assert len({place.rank // place.ranks_per_node for place in places[host : host + local]}) == 1


@pytest.mark.parametrize(
    ("ranks", "options", "changes", "cause", "nearest"),
    [
        (1, {"tp": 2}, {}, "tp 2 takes 2 rank", "mesh.tp=1"),
        (8, {"dp_shard": 4}, {}, "dp_shard 4 takes 4 rank.s., and the run has 8", "mesh.dp_shard=8"),
        (8, {"cp": 3}, {}, "takes 6 rank", "mesh.cp=4"),
        (8, {"tp": 8}, {}, "tp 8 does not divide model.n_kv_heads, which is 4", "mesh.dp_shard=2 mesh.tp=4"),
        (4, {"tp": 4}, {"d_mlp": 50}, "does not divide model.d_mlp", "mesh.dp_shard=2 mesh.tp=2"),
        (4, {"tp": 4}, {"vocab_size": 3}, "the 3 ids of the vocabulary", "mesh.dp_shard=2 mesh.tp=2"),
        (8, {"pp": 8}, {}, "8 stages, each of which needs a layer, and the model has 4", "mesh.pp=4 mesh.dp_shard=2"),
        (4, {"pp": 4, "pp_schedule": "interleaved"}, {}, "makes 8 stages", "mesh.pp=2 mesh.dp_shard=2"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest_that_work(ranks, options, changes, cause, nearest):
    shape, world = small_shape(n_layers=4, **changes), World(1, ranks)
    with pytest.raises(UserError, match=cause) as refusal:
        layout(world, shape, Standard().split(shape), **options)
    offers = [line.strip() for line in str(refusal.value).splitlines()[1:]]
    assert offers[0] == nearest
    for offer in offers:
        overrides = {key: int(value) for key, value in re.findall(r"mesh\.(\w+)=(\d+)", offer)}
        assert math.prod(layout(world, shape, Standard().split(shape), **options | overrides).axes.values()) == ranks


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    nodes=sizes,
    local=sizes,
    options=st.fixed_dictionaries(
        {"pp": sizes, "cp": sizes, "tp": sizes} | dict.fromkeys(["dp_shard", "dp_replicate"], sizes | st.just("auto"))
    ),
)
def test_every_offer_works_when_it_is_added_to_the_command(nodes, local, options):
    try:
        attempts = [layout(World(nodes, local), **options)]
    except UserError as refusal:
        offers = [re.findall(r"mesh\.(\w+)=(\d+)", line) for line in str(refusal).splitlines()[1:]]
        attempts = [layout(World(nodes, local), **options | dict(offer)) for offer in offers]
    assert {math.prod(attempt.axes.values()) for attempt in attempts} == {nodes * local}


def test_a_block_that_states_no_split_is_refused_only_under_tp():
    assert layout(World(1, 4), split=None, cp=2, pp=2).stages == 2
    with pytest.raises(UserError, match=r"(?s)needs a block that states how it divides.*mesh.tp=1"):
        layout(World(1, 2), split=None, tp=2)


@pytest.mark.parametrize(
    "options", [{"pp_stages_per_rank": 2}, {"pp_schedule": "interleaved", "pp_stages_per_rank": 1}]
)
def test_stages_that_the_schedule_cannot_run_are_refused(options):
    with pytest.raises(ValidationError, match="pp_stages_per_rank is 1 under"):
        FSDP(**options)


def test_only_a_large_model_is_resharded_unless_the_recipe_says():
    large = small_shape(n_layers=24, n_heads=16, d_model=1024)
    assert layout(World(1, 2)).keeps_gathered and layout(World(1, 2)).gathers_at_once
    assert not layout(World(1, 2), small_shape(d_model=512)).gathers_at_once
    assert not layout(World(1, 2), reshard=True).keeps_gathered
    assert not layout(World(1, 2), large).keeps_gathered
    assert layout(World(1, 2), large, reshard=False).keeps_gathered
    assert layout(World(1, 2), large, dp_replicate=2).keeps_gathered


def test_layouts_and_one_process_import_none_of_the_distributed_packages():
    script = """
import sys
from tests.support.models import small_shape
from turnout.api import Precision, World
from turnout.base.hardware import find_device
from turnout_plugins.mesh.builder import FSDP

FSDP(pp=2, cp=2).layout(World(64, 8), small_shape(), None)
FSDP().build(FSDP().layout(World(), small_shape(), None), find_device("cpu"), Precision())
print([name for name in ("fsdp", "tensor", "pipelining") if f"torch.distributed.{name}" in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
