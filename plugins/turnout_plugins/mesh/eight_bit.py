"""Gathering a projection's weight in 8 bits, through FSDP's hooks for extended tensors.

The gathered values are widened again. Quantizing those gives back the same 8-bit values, so the projection computes
what it does in one process, and nothing else has to know.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from turnout.api import WEIGHT, Layout, Linear, Quantizer, internals


def gather_in_8_bits(module: nn.Module, layout: Layout, dtype: torch.dtype) -> None:
    """For each sharded projection that has a quantizer. `dtype` is that of the matmuls."""
    for layer in module.modules():
        if isinstance(layer, Linear) and (quantizer := layer.quantizer) is not None:
            quantizer.keeps_weight, shards = layout.keeps_gathered, layout.parameter_shards
            # A row's scale may need ranks that are not in the gather, and FSDP pads uneven shards.
            if shards > 1 and len(layer.weight) % shards == 0 and quantizer.quantizes_rows_alone:
                local = internals.local_tensor(layer.weight)
                gather = _Gather(layer, quantizer, local, dtype)
                local.fsdp_pre_all_gather, local.fsdp_post_all_gather = gather.before, gather.after


class _Gather:
    def __init__(self, layer: Linear, quantizer: Quantizer, shard: Tensor, dtype: torch.dtype) -> None:
        self._layer, self._quantizer, self._shard, self._dtype = layer, quantizer, shard, dtype

    def before(self, mesh: DeviceMesh) -> tuple[tuple[Tensor, ...], tuple[DeviceMesh | None, torch.dtype]]:
        """What this rank sends, and what `after` must know. FSDP wants the same sizes each time."""
        quantizer, shard = self._quantizer, self._shard.detach().to(self._dtype)
        into = quantizer.target(WEIGHT, shard)
        assert into.values is not None
        if narrow := quantizer.used and self._layer.training:
            quantizer.fill(WEIGHT, shard, into)
        return (into.values.view(torch.int8), into.scale.view(-1)), (None if narrow else mesh, into.dtype)

    def after(
        self,
        gathered: tuple[Tensor, ...],
        known: tuple[DeviceMesh | None, torch.dtype],
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        (values, scales), (mesh, narrow) = gathered, known
        whole = torch.empty_like(values, dtype=dtype) if out is None else out.data
        if mesh is None:
            rows = values.view(narrow).view(len(scales), -1)
            whole.view_as(rows).copy_(rows.float() * scales[:, None])
        else:  # An evaluation and a launch's first pass take the weight as it is.
            dist.all_gather_into_tensor(whole, self._shard.detach().to(dtype), mesh.get_group(mesh.ndim - 1))
        return whole, (whole,)
