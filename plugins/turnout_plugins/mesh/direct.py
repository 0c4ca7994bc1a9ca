"""FSDP's two collectives for gloo, as transfers straight between each pair of ranks.

gloo's own reduce-scatter is an all-reduce of a copy, and its all-gather goes through a second buffer. These move
each byte once. They have the interface that FSDP's `set_custom_all_gather` and `set_custom_reduce_scatter` take.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class _Direct:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class DirectAllGather(_Direct):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool) -> None:
        parts, peers = output_tensor.view(group.size(), -1), _peers(group)
        parts[group.rank()] = input_tensor  # Nothing is copied where, as in FSDP, it is that memory already.
        _swap([input_tensor] * len(peers), [parts[peer] for peer in peers], group)


class DirectReduceScatter(_Direct):
    """It always sums, which is all that the stages ask FSDP for."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: object) -> None:
        parts, peers = input_tensor.view(group.size(), -1), _peers(group)
        others = [torch.empty_like(output_tensor) for _ in peers[1:]]
        _swap([parts[peer] for peer in peers], [output_tensor, *others], group)
        for term in (*others, parts[group.rank()]):
            output_tensor += term


def _peers(group: dist.ProcessGroup) -> list[int]:
    return [peer for peer in range(group.size()) if peer != group.rank()]


def _swap(sent: Sequence[Tensor], received: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """Send a tensor to each peer, and receive one from each."""
    transfers = [
        dist.P2POp(direction, tensor, group=group, group_peer=peer)
        for direction, tensors in ((dist.irecv, received), (dist.isend, sent))
        for peer, tensor in zip(_peers(group), tensors, strict=True)
    ]
    for transfer in dist.batch_isend_irecv(transfers):
        transfer.wait()
