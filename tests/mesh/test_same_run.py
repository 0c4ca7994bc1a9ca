"""Every layout gives one process's initial weights, losses and gradients, in fp32 with dropout on."""

from dataclasses import replace
from functools import cache

import pytest
from turnout_speedrun.block import Speedrun

from tests.mesh.blocks import IrregularBuilder, ReportingBuilder, ZLoss
from tests.mesh.harness import FAST, GQA, Case, assert_same_as_one_process, build, observe_all, step
from tests.support.models import relative_error
from turnout.model.tuning import Tuning
from turnout.testing.ranks import run_ranks
from turnout_plugins.adapters.lora import LoRA

RING = {"cp_rotate": "ring"}
INTERLEAVED = {"pp_schedule": "interleaved"}
LAYOUTS = {
    1: {"fsdp alone": {}},
    2: {
        "shard 2": {},
        "replicate 2": {"dp_replicate": 2},
        "cp 2": {"cp": 2},
        "ring 2": {"cp": 2, **RING},
        "tp 2": {"tp": 2},
        "pp 2": {"pp": 2},
        "interleaved 2": {"pp": 2, **INTERLEAVED},
    },
    3: {"shard 3": {}, "cp 3": {"cp": 3}, "ring 3": {"cp": 3, **RING}, "pp 3": {"pp": 3}},
    4: {
        "replicate 2 x shard 2": {"dp_replicate": 2},
        "shard 2 x cp 2": {"cp": 2},
        "replicate 2 x ring 2": {"dp_replicate": 2, "cp": 2, **RING},
        "shard 2 x tp 2": {"tp": 2},
        "cp 2 x tp 2": {"cp": 2, "tp": 2},
        "shard 2 x pp 2": {"pp": 2},
        "ring 2 x pp 2": {"cp": 2, "pp": 2, **RING},
        "tp 2 x pp 2": {"tp": 2, "pp": 2},
        "shard 2 x interleaved 2": {"pp": 2, **INTERLEAVED},
    },
}


def variants(mesh):
    """Two cases that differ in everything. No axis divides the lengths, the vocabulary or the layers."""
    layers = 5 if "pp_schedule" in mesh else 4 if mesh.get("pp") == 3 else 3 if "pp" in mesh else 2
    # With `reshard: auto` a model this small is a single unit, which the cases further down cover.
    yield "gpt2", Case(mesh | {"reshard": False}, {"n_layers": layers, "seq_len": 17}, real_labels=(0, 1, 7))
    llama = GQA | {"n_layers": layers, "seq_len": 25}
    yield "llama", Case(mesh | {"reshard": True}, llama, micro_batch=2, documents=True, recompute=True, **FAST)


CASES = {
    ranks: {f"{layout}, {model}": case for layout, mesh in layouts.items() for model, case in variants(mesh)}
    for ranks, layouts in LAYOUTS.items()
}
IRREGULAR = {"block": IrregularBuilder(), "micro_batch": 2}
CASES[2] |= {
    "shard 2, uneven micro-batches": Case(samples=14, micro_batch=3, **FAST),
    "shard 2, one rank without labels": Case(samples=6, real_labels=(0, 0, 0, 0, 1, 7)),
    "shard 2, irregular block": Case({"reshard": False}, **IRREGULAR),
    "ring 2, irregular block": Case({"cp": 2, **RING, "reshard": True}, **IRREGULAR),
    "cp 2, one token": Case({"cp": 2}, {"seq_len": 1}, **FAST),
    "tp 2, fused loss, tied": Case({"tp": 2}, {"mlp": "gelu_tanh"}, **FAST),
    "tp 2, plain loss, untied": Case({"tp": 2}, GQA, recompute=True),
    "tp 2, three ids": Case({"tp": 2}, {"vocab_size": 3}, **FAST),
    "pp 2, uneven micro-batches": Case({"pp": 2}, samples=7, micro_batch=3, **FAST),
    "pp 2, one sample": Case({"pp": 2}, samples=1),
    "pp 2, irregular block": Case({"pp": 2}, **IRREGULAR),
    "interleaved 2, an odd count": Case({"pp": 2, **INTERLEAVED}, {"n_layers": 4}, samples=5, micro_batch=1),
    "interleaved 2, three stages each": Case({"pp": 2, "pp_stages_per_rank": 3, **INTERLEAVED}, {"n_layers": 6}),
}
CASES[3] |= {
    "shard 3, irregular block": Case(**IRREGULAR),
    "tp 3, odd heads": Case({"tp": 3}, {"n_heads": 3, "d_model": 24}, **FAST),
    "interleaved 3, one micro-batch": Case({"pp": 3, **INTERLEAVED}, {"n_layers": 7}, micro_batch=12),
}
CASES[4] |= {"replicate 2 x tp 2": Case({"dp_replicate": 2, "tp": 2}, **FAST)}
CASES[4] |= {"replicate 2 x shard 2, irregular block": Case({"dp_replicate": 2}, **IRREGULAR)}
REPORTING = {
    "block": ReportingBuilder(),
    "loss": ZLoss(),
    "terms": ("z", "size", "even", "logit_z"),
    "real_labels": (0, 1, 7),
}
for ranks, layout in [(2, name) for name in LAYOUTS[2]] + [
    (4, "tp 2 x pp 2"),
    (4, "cp 2 x tp 2"),
    (4, "shard 2 x pp 2"),
]:
    mesh = LAYOUTS[ranks][layout]
    sizes = {"n_layers": 4 if "pp_schedule" in mesh else 3, "seq_len": 17}
    CASES[ranks][f"{layout}, terms"] = Case(
        mesh | {"reshard": True}, sizes, micro_batch=5, recompute=ranks == 4, **REPORTING
    )
    CASES[ranks][f"{layout}, speedrun"] = Case(mesh, GQA | sizes | {"mlp": "gelu"}, Speedrun(), FAST["loss"])
MODERN = GQA | {
    "n_layers": 3,
    "seq_len": 25,
    "head_dim": 12,
    "qk_norm": "full",
    "qkv_bias": True,
    "window": (5, 14, None),
}
for ranks, layout in [(2, "cp 2"), (2, "tp 2"), (2, "pp 2"), (3, "ring 3"), (4, "cp 2 x tp 2")]:
    CASES[ranks][f"{layout}, windows"] = Case(LAYOUTS[ranks][layout], MODERN, documents=True, **FAST)
    wide = MODERN | {"norm": "layernorm", "bias": True, "mlp": "geglu"}
    CASES[ranks][f"{layout}, windows, standard"] = Case(LAYOUTS[ranks][layout], wide, documents=ranks == 3)
# The first stage of a pipeline has nothing to train in the second of these.
LORA, TOP = Tuning(LoRA(rank=3, dropout=0.2)), Tuning(freeze=["tokens", "positions", "blocks.[01]"])
for ranks, layout in [(2, "cp 2"), (2, "tp 2"), (2, "pp 2"), (4, "shard 2 x pp 2"), (4, "cp 2 x tp 2")]:
    mesh, sizes = LAYOUTS[ranks][layout] | {"reshard": ranks == 4}, {"n_layers": 3, "n_kv_heads": 2, "seq_len": 17}
    sparse = {"real_labels": (0, 0, 0, 0, 5, 1), "skips_unlabeled": True}
    CASES[ranks][f"{layout}, lora"] = Case(mesh, sizes, tuning=LORA, recompute=ranks == 4, **sparse, **FAST)
    if "pp" in layout or layout == "tp 2":
        CASES[ranks][f"{layout}, frozen"] = Case(mesh, sizes, loss=ZLoss(), terms=("logit_z",), tuning=TOP, **sparse)


@cache
def observed(ranks):
    return run_ranks(ranks, observe_all, CASES[ranks])


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks, cases in CASES.items() for name in cases])
def test_a_layout_gives_the_run_of_one_process(ranks, name):
    assert_same_as_one_process(CASES[ranks][name], [results[name] for results in observed(ranks)])


def compiled_and_eager_gradients():
    mesh = {"cp": 2, "tp": 2, "reshard": True, **RING}
    eager = Case(mesh, {"n_layers": 1}, documents=True, recompute=True, **FAST)
    # Generating code would take minutes, and adds nothing that depends on the mesh.
    cases = replace(eager, compile=True, compiler="aot_eager"), eager
    return [step(case, *build(case)[::2], case.batch(0))[1] for case in cases]


def test_a_block_compiles_as_one_graph_with_its_collectives_inside():
    for compiled, eager in run_ranks(4, compiled_and_eager_gradients):
        assert max(map(relative_error, compiled, eager)) < 1e-5
