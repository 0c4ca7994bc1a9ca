"""The contract of the `mesh` kind: from the world to the meshes and how to apply them. It knows no block class."""

from abc import ABC, abstractmethod

from turnout.base.hardware import Device, World
from turnout.contracts.attention import AttentionBackend
from turnout.contracts.block import Split
from turnout.contracts.mesh import Layout, ShardedModel
from turnout.contracts.options import Options
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.gpt import GPT


class Mesh(ABC):
    """A layout on live processes. Assembly calls these methods in this order."""

    layout: Layout

    def wrap_attention(self, backend: AttentionBackend) -> AttentionBackend:
        """The back end that blocks get, which reaches the keys and values that other ranks hold."""
        return backend

    def split(self, model: GPT, split: Split | None) -> None:  # noqa: B027 (most meshes divide no features)
        """Divide the model's features, in place, while its parameters are on the meta device."""

    @abstractmethod
    def shard(self, model: GPT) -> ShardedModel:
        """Give this rank's parameters memory, left uninitialized, under `model.precision`."""


class MeshBuilder(Options):
    """The contract of the `mesh` kind."""

    @abstractmethod
    def layout(self, world: World, shape: ModelShape, split: Split | None) -> Layout:
        """Pure arithmetic, for any cluster. Raises `UserError` for a layout that cannot work."""

    @abstractmethod
    def build(self, layout: Layout, device: Device, precision: Precision) -> Mesh:
        """The mesh. With more than one rank, the default process group is already up."""
