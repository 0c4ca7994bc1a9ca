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
    """This rank's one-dimensional mesh along each axis, by name. All are built, also at size 1.

    `ep` and `ep_shard` are there only under expert parallelism.
    """

    def __init__(self, axes: Axes, device_type: str, ep: int = 1) -> None:
        world = init_device_mesh(device_type, tuple(axes), mesh_dim_names=axes._fields)
        super().__init__({axis: world[axis] for axis in axes._fields})
        # Further calls of `init_device_mesh` would make every other axis's communicators again.
        self.update({name: internals.flatten_mesh(world[spanned], name) for name, spanned in _DERIVED.items()})
        self._ranks = {"dp_shard_cp": self["dp_cp"].mesh.view(axes.dp_replicate, -1)}
        if ep > 1:
            # `dp_shard_cp` again, as neighbours that have other experts and ranks that divide the same ones.
            sizes = (axes.pp * axes.dp_replicate, axes.dp_shard * axes.cp // ep, ep, axes.tp)
            names = ("outer", "ep_shard", "ep", "inner")
            again = init_device_mesh(device_type, sizes, mesh_dim_names=names)
            self.update({name: again[name] for name in ("ep_shard", "ep")})
            self._ranks["ep_shard"] = self._ranks["dp_shard_cp"][:, self["ep"].get_local_rank() :: ep]

    def for_fsdp(self, name: str = "dp_shard_cp") -> DeviceMesh:
        """`dp_shard_cp` or `ep_shard`, under `dp_replicate` where there are replicas."""
        shards, replicas = self[name], self["dp_replicate"]
        if replicas.size() == 1:
            return shards
        groups = [replicas.get_group(), shards.get_group()]
        return DeviceMesh.from_group(
            groups, shards.device_type, self._ranks[name], mesh_dim_names=("dp_replicate", name)
        )
