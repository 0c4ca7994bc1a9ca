"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them and back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from turnout.api import GPT, Compute, experts_to_deal, group_sizes
from turnout_plugins.mesh.weights import Cut


def deal_experts(model: GPT, mesh: DeviceMesh) -> dict[nn.Parameter, Cut]:
    """Hand each `Experts` layer its exchange. Returns how their parameters, on the meta device, are to be cut."""
    cuts, exchange = dict[nn.Parameter, Cut](), AllToAll(mesh.get_group())
    for layer in experts_to_deal(model, mesh.size()):
        layer.exchange = exchange
        cuts |= dict.fromkeys(layer.parameters(), Cut.evenly(mesh, 0, layer.count))
    return cuts


class AllToAll:
    """A `TokenExchange`. Each rank sends just the rows that it has for each other, which may be none."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, rows: Tensor, ends: Tensor, compute: Compute) -> Tensor:
        leaving = group_sizes(ends).view(self._group.size(), -1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self._group)
        # The one wait for the device: a collective takes its sizes from the host, and nothing is padded to fixed ones.
        sent, received = torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()
        experts = torch.repeat_interleave(arriving.flatten(), output_size=sum(received)) % arriving.shape[1]
        outputs = compute(_Travel.apply(rows, sent, received, self._group), experts)
        returned: Tensor = _Travel.apply(outputs, received, sent, self._group)
        return returned


class _Travel(torch.autograd.Function):
    """Rows go to the ranks in turn, so many to each. Their gradients come back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty((sum(received), rows.shape[1]))
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Travel.apply(grad, *ctx.way_back), None, None, None
