"""Transfers straight between pairs of ranks, and FSDP's two collectives made of them.

gloo's own reduce-scatter is an all-reduce of a copy, and its all-gather goes through a second buffer. These move
each byte once. They have the interface that FSDP's `set_custom_all_gather` and `set_custom_reduce_scatter` take.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def transfer(
    sent: Mapping[int, Tensor], received: Mapping[int, Tensor], group: dist.ProcessGroup
) -> Callable[[], None]:
    """Start sending and receiving contiguous tensors, keyed by the peer's rank in the group. The result waits."""
    # As one batch, since NCCL would deadlock if two ranks each waited to receive from the other.
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(direction, tensor, group=group, group_peer=peer)
            for direction, tensors in ((dist.irecv, received), (dist.isend, sent))
            for peer, tensor in tensors.items()
        ]
    )

    def wait() -> None:
        for work in works:
            work.wait()

    return wait


class _Direct:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class DirectAllGather(_Direct):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool) -> None:
        parts = dict(enumerate(output_tensor.view(group.size(), -1)))
        parts.pop(group.rank()).copy_(input_tensor)  # Free where, as in FSDP, it is that memory already.
        transfer(dict.fromkeys(parts, input_tensor), parts, group)()


class DirectReduceScatter(_Direct):
    """It always sums, which is all that the stages ask FSDP for."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: object) -> None:
        parts = dict(enumerate(input_tensor.view(group.size(), -1)))
        own, others = parts.pop(group.rank()), [torch.empty_like(output_tensor) for _ in range(group.size() - 2)]
        transfer(parts, dict(zip(parts, [output_tensor, *others], strict=True)), group)()
        for term in (*others, own):
            output_tensor += term
