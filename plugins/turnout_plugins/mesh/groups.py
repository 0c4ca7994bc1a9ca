"""The device meshes of a layout: the five atomic ones, and those derived from them."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from turnout_plugins.mesh.axes import Axes

DERIVED = {
    "dp": ("dp_replicate", "dp_shard"),  # Ranks that read different samples.
    "dp_shard_cp": ("dp_shard", "cp"),  # Ranks that divide the stored weights.
    "dp_cp": ("dp_replicate", "dp_shard", "cp"),  # Ranks whose losses are over different tokens.
}


class Meshes(dict[str, DeviceMesh]):
    """This rank's one-dimensional mesh along each axis, by name. All are built, also at size 1."""

    def __init__(self, axes: Axes, device_type: str) -> None:
        self._grid = torch.arange(math.prod(axes)).view(axes)
        for name, spanned in ({axis: (axis,) for axis in axes._fields} | DERIVED).items():
            self[name] = DeviceMesh.from_group(_own_group(self._lines(spanned)), device_type, mesh_dim_names=(name,))

    def for_fsdp(self) -> DeviceMesh:
        """`dp_shard_cp`, under `dp_replicate` where there are replicas."""
        shards, replicas = self["dp_shard_cp"], self["dp_replicate"]
        if replicas.size() == 1:
            return shards
        return DeviceMesh.from_group(
            [replicas.get_group(), shards.get_group()],
            shards.device_type,
            self["dp_cp"].mesh.view(replicas.size(), shards.size()),
            mesh_dim_names=("dp_replicate", "dp_shard_cp"),
        )

    def pipeline_ends(self) -> dist.ProcessGroup:
        """The group of the first and last rank of this pipeline, for those two. Every rank must call it."""
        return _own_group(self._lines(("pp",))[:, [0, -1]])

    def _lines(self, spanned: tuple[str, ...]) -> Tensor:
        """(groups, size): all ranks, with those that differ only along the spanned axes in one row."""
        dims = [Axes._fields.index(axis) for axis in spanned]
        last = list(range(-len(dims), 0))
        return self._grid.movedim(dims, last).flatten(last[0]).flatten(0, -2)


def _own_group(lines: Tensor) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(lines.tolist())[0]
    return group
