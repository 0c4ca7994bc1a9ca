"""The estimates against real runs."""

import sys

import pytest

from tests.support.measuring import bytes_sent, each, tensor_peak, write_tokens
from turnout import check
from turnout.testing.ranks import run_ranks

ACTIVATIONS = "model={n_layers: 3, n_heads: 2, d_model: 64, seq_len: 64, vocab_size: 256} | train.global_batch=8"
WEIGHTS = "model={n_layers: 2, n_heads: 2, d_model: 128, seq_len: 8, vocab_size: 1000} | train.global_batch=4"
LLAMA = "model={norm: rmsnorm, mlp: swiglu, positions: rope, bias: false, tie_embeddings: false, dropout: 0.1}"
STANDARD, RECOMPUTE, BF16 = "block=standard", "train.activation_checkpointing=true", "precision.dtype=bf16"
LORA = "adapter=lora"

BOTH_BLOCKS = [[ACTIVATIONS, *block, *recompute] for block in ([], [STANDARD]) for recompute in ([], [RECOMPUTE])]
ONE_RANK = [
    *BOTH_BLOCKS,
    [ACTIVATIONS, LLAMA, BF16],
    [ACTIVATIONS, "loss=torch_crossentropy", "model.vocab_size=2000"],
    [WEIGHTS, BF16],
    [WEIGHTS, "train.micro_batch=1", "optimizer=muon"],
    [WEIGHTS, "train.micro_batch=1", "precision=pure", BF16],
    [ACTIVATIONS, LLAMA, BF16, LORA],
]
TWO_RANKS = [
    *BOTH_BLOCKS,
    [WEIGHTS, BF16, "train.micro_batch=1"],
    [WEIGHTS, "mesh.reshard=true"],
    [WEIGHTS, "mesh.reshard=false"],
    [ACTIVATIONS, BF16, LORA, "mesh.tp=2"],
    [ACTIVATIONS, "mesh.tp=2"],
    [ACTIVATIONS, "mesh.pp=2"],
]
TRAFFIC = [
    [WEIGHTS, BF16, "train.micro_batch=1"],
    [WEIGHTS, "mesh.reshard=true", "train.micro_batch=1"],
    [WEIGHTS, "mesh.dp_replicate=2"],
    [WEIGHTS, LORA],
    [ACTIVATIONS, "mesh.cp=2"],
    [ACTIVATIONS, "mesh.tp=2"],
    [ACTIVATIONS, "mesh.pp=2"],
]


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    tokens = write_tokens(tmp_path_factory.mktemp("data") / "tokens.npy", 256)
    return lambda case: ["device=cpu", "precision.dtype=fp32", f"data.train={tokens}", *" | ".join(case).split(" | ")]


def test_memory_is_within_15_percent_of_the_allocators_peak(overrides):
    cases = [overrides(case) for case in ONE_RANK]
    estimates = [check("base", *case).memory for case in cases]
    assert [memory.peak for memory in estimates] == pytest.approx(each(tensor_peak, cases), rel=0.15)
    assert all(sum(memory.parts.values()) == memory.peak for memory in estimates)


def test_memory_on_two_ranks_is_within_15_percent_of_the_allocators_peak(overrides):
    cases = [overrides(case) for case in TWO_RANKS]
    measured = map(max, *run_ranks(2, each, tensor_peak, cases))
    assert [check("base", *case, nproc=2).memory.peak for case in cases] == pytest.approx([*measured], rel=0.15)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts what a process writes")
def test_traffic_is_what_reaches_the_sockets(overrides):
    cases = [overrides(case) for case in TRAFFIC]
    measured = map(max, *run_ranks(2, each, bytes_sent, cases))
    estimated = [sum(check("base", *case, nproc=2).communication.values()) for case in cases]
    assert estimated == pytest.approx([*measured], rel=0.03)
