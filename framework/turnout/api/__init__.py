"""What a plugin may use. The built-ins import nothing else from the core.

This module imports torch, so a plugin's hooks should need only `turnout.hookimpl` and `turnout.Component`.
"""

from turnout.api import data
from turnout.api.data import *  # noqa: F403
from turnout.base.arithmetic import divisors, portion
from turnout.base.errors import RunError, UserError
from turnout.base.hardware import Device, World
from turnout.base.locations import cache_folder, shipped
from turnout.contracts.attention import Attention, AttentionBackend, unpack
from turnout.contracts.batch import IGNORE, Batch, Context, Mask
from turnout.contracts.block import STANDARD_LAYOUT, BlockBuilder, Recorder, Split
from turnout.contracts.logger import Logger, LoggerBuilder, RunInfo
from turnout.contracts.loss import Head, Loss, LossBuilder
from turnout.contracts.mesh import Layout, Mesh, MeshBuilder, Objective, ShardedModel
from turnout.contracts.mixin import Mixin, MixinBuilder
from turnout.contracts.optimizer import Optimizer, OptimizerBuilder
from turnout.contracts.options import Auto, Options, RecipePath
from turnout.contracts.partitioner import INITIAL_NODES, Partitioner, PartitionerBuilder, Sampling
from turnout.contracts.precision import DTYPE_NAMES, DTYPES, DtypeName, Precision, PrecisionPolicy
from turnout.contracts.resolvable import Resolvable
from turnout.contracts.schedule import Schedule
from turnout.contracts.shape import ModelShape
from turnout.contracts.weight import Weight
from turnout.model.attention import TorchAttention
from turnout.model.attention.pieces import Piece
from turnout.model.attention.piecewise import PiecewiseAttention, repeat_heads, sum_heads
from turnout.model.gpt import GPT
from turnout.model.layers import (
    Dropout,
    Linear,
    Norm,
    Normal,
    dropout_mask,
    rotary_angles,
    rotate,
    widen,
)
from turnout.model.local import LocalModel
from turnout.model.random import fold, named_key

__all__ = [
    "DTYPES",
    "DTYPE_NAMES",
    "GPT",
    "IGNORE",
    "INITIAL_NODES",
    "STANDARD_LAYOUT",
    "Attention",
    "AttentionBackend",
    "Auto",
    "Batch",
    "BlockBuilder",
    "Context",
    "Device",
    "Dropout",
    "DtypeName",
    "Head",
    "Layout",
    "Linear",
    "LocalModel",
    "Logger",
    "LoggerBuilder",
    "Loss",
    "LossBuilder",
    "Mask",
    "Mesh",
    "MeshBuilder",
    "Mixin",
    "MixinBuilder",
    "ModelShape",
    "Norm",
    "Normal",
    "Objective",
    "Optimizer",
    "OptimizerBuilder",
    "Options",
    "Partitioner",
    "PartitionerBuilder",
    "Piece",
    "PiecewiseAttention",
    "Precision",
    "PrecisionPolicy",
    "RecipePath",
    "Recorder",
    "Resolvable",
    "RunError",
    "RunInfo",
    "Sampling",
    "Schedule",
    "ShardedModel",
    "Split",
    "TorchAttention",
    "UserError",
    "Weight",
    "World",
    "cache_folder",
    "divisors",
    "dropout_mask",
    "fold",
    "named_key",
    "portion",
    "repeat_heads",
    "rotary_angles",
    "rotate",
    "shipped",
    "sum_heads",
    "unpack",
    "widen",
]
__all__ += data.__all__
