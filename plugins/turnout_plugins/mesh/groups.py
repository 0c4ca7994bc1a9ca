"""The device meshes of a layout: the five atomic ones, and those derived from them."""

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from turnout.api import internals
from turnout_plugins.mesh.axes import Axes

_DERIVED = {
    "dp": ("dp_replicate", "dp_shard"),  # Ranks that read different samples.
    "dp_shard_cp": ("dp_shard", "cp"),  # Ranks that divide the stored weights.
    "dp_cp": ("dp_replicate", "dp_shard", "cp"),  # Ranks whose losses are over different tokens.
}


class Meshes(dict[str, DeviceMesh]):
    """This rank's one-dimensional mesh along each axis, by name. All are built, also at size 1."""

    def __init__(self, axes: Axes, device_type: str) -> None:
        world = init_device_mesh(device_type, tuple(axes), mesh_dim_names=axes._fields)
        super().__init__({axis: world[axis] for axis in axes._fields})
        # Further calls of `init_device_mesh` would make every other axis's communicators again.
        self.update({name: internals.flatten_mesh(world[spanned], name) for name, spanned in _DERIVED.items()})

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
