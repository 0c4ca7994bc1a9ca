"""The hooks. Each collects the components of one kind, and none runs while a model trains."""

from collections.abc import Iterable
from dataclasses import dataclass

import pluggy

PROJECT = "turnout"
"""The entry-point group, and the prefix of every hook."""

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@dataclass(frozen=True)
class Component:
    """Something that a recipe can select.

    `target` is a subclass of the kind's contract, or `"module:Class"` so that listing imports nothing.
    """

    name: str
    summary: str
    target: str | type
    aliases: tuple[str, ...] = ()


class Hooks:
    """`turnout_KIND` yields the components for the recipe key KIND."""

    @_hookspec
    def turnout_precision(self) -> Iterable[Component]:
        """Precision policies: the dtypes of matmuls, parameters, reductions and the residual stream."""
        raise NotImplementedError

    @_hookspec
    def turnout_mixin(self) -> Iterable[Component]:
        """Optimizer mixins: loss scaling, and the decision to skip a step."""
        raise NotImplementedError

    @_hookspec
    def turnout_block(self) -> Iterable[Component]:
        """Blocks: the layer that a model repeats."""
        raise NotImplementedError

    @_hookspec
    def turnout_adapter(self) -> Iterable[Component]:
        """Adapters: a few new parameters on a frozen model's projections."""
        raise NotImplementedError

    @_hookspec
    def turnout_kernels(self) -> Iterable[Component]:
        """Kernels: how the fused operations of blocks, losses and optimizers are computed."""
        raise NotImplementedError

    @_hookspec
    def turnout_mesh(self) -> Iterable[Component]:
        """Mesh builders: how a model and a batch are spread over processes."""
        raise NotImplementedError

    @_hookspec
    def turnout_partitioner(self) -> Iterable[Component]:
        """Data partitioners: which samples each data rank reads at each step."""
        raise NotImplementedError

    @_hookspec
    def turnout_loss(self) -> Iterable[Component]:
        """Losses: from the last hidden states and the output projection to a number."""
        raise NotImplementedError

    @_hookspec
    def turnout_optimizer(self) -> Iterable[Component]:
        """Optimizers: from gradients to new weights."""
        raise NotImplementedError

    @_hookspec
    def turnout_schedule(self) -> Iterable[Component]:
        """Schedules: the learning rate at each step."""
        raise NotImplementedError

    @_hookspec
    def turnout_source(self) -> Iterable[Component]:
        """Data sources: file formats that open as a stream of tokens."""
        raise NotImplementedError

    @_hookspec
    def turnout_logger(self) -> Iterable[Component]:
        """Loggers: where metrics go besides the run folder."""
        raise NotImplementedError

    @_hookspec
    def turnout_callback(self) -> Iterable[Component]:
        """Callbacks: what watches a run from between its steps. A recipe lists them under `callbacks`."""
        raise NotImplementedError

    @_hookspec
    def turnout_architecture(self) -> Iterable[Component]:
        """Architectures: Transformers' families of model, for import and export. No recipe key selects one."""
        raise NotImplementedError


CONTRACTS = {
    "precision": "turnout.contracts.precision:PrecisionPolicy",
    "mixin": "turnout.contracts.mixin:MixinBuilder",
    "block": "turnout.model.block:BlockBuilder",
    "adapter": "turnout.model.adapter:AdapterBuilder",
    "kernels": "turnout.model.kernels:Kernels",
    "mesh": "turnout.model.mesh:MeshBuilder",
    "partitioner": "turnout.contracts.partitioner:PartitionerBuilder",
    "loss": "turnout.contracts.loss:LossBuilder",
    "optimizer": "turnout.contracts.optimizer:OptimizerBuilder",
    "schedule": "turnout.contracts.schedule:Schedule",
    "source": "turnout.contracts.source:DataSource",
    "logger": "turnout.contracts.logger:LoggerBuilder",
    "callback": "turnout.contracts.callback:Callback",
    "architecture": "turnout.contracts.architecture:Architecture",
}
"""Each kind, and the class that its components' targets derive from."""
