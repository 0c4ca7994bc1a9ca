import sys

import pytest
import torch

from tests.support.attention import masks
from turnout.api import Device, Precision, UserError
from turnout.model.attention.cutting import cut
from turnout.registry.kernels import resolve
from turnout_plugins.blocks.standard import Standard
from turnout_plugins.kernels.xformers import attention_bias

MASKS = masks(batch=3, length=24)
CPU, GPU = (Device(kind, "any", 2**30, torch.bfloat16) for kind in ("cpu", "cuda"))


@pytest.mark.parametrize("name", MASKS)
def test_the_masks_handed_to_xformers_equal_the_reference(name):
    pytest.importorskip("xformers.ops.fmha")
    mask, queries, keys = MASKS[name]
    query_ids, key_ids = torch.arange(3 * queries).view(3, queries), torch.arange(3 * keys).view(3, keys)
    seen = torch.zeros(3 * queries, 3 * keys, dtype=torch.bool)
    for piece in cut(mask, query_ids, keys):
        bias = attention_bias(piece)
        for rows, columns in zip(piece.queries.take(query_ids), piece.keys.take(key_ids), strict=True):
            seen[rows[:, None], columns] |= True if bias is None else bias.materialize((len(rows), len(columns))) == 0
    assert seen.equal(torch.block_diag(*mask.dense(queries, keys, "cpu").expand(3, -1, -1)))


def test_auto_is_resolved_to_what_runs():
    block = resolve("block", Standard(), GPU, Precision())
    assert block.attention == block.attention_backend().name == "torch"


def test_selecting_xformers_on_a_cpu_says_why_it_cannot_run():
    with pytest.raises(UserError, match=r"only for GPUs.*block\.attention=auto"):
        resolve("block", Standard(attention="xformers"), CPU, Precision())


def test_selecting_xformers_without_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "xformers.ops.fmha", None)
    with pytest.raises(UserError, match="`xformers` extra"):
        resolve("block", Standard(attention="xformers"), GPU, Precision())
