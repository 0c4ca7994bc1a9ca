"""What a plugin may use. The built-ins import nothing else from the core.

This module imports torch, so a plugin's hooks should need only `turnout.hookimpl` and `turnout.Component`.
"""

from turnout.api import data
from turnout.api.data import *  # noqa: F403
from turnout.base import internals
from turnout.base.arithmetic import divisors, portion
from turnout.base.errors import RunError, UserError
from turnout.base.hardware import Device, World
from turnout.base.locations import cache_folder, shipped
from turnout.base.storage import publish, replacing
from turnout.contracts.architecture import Architecture
from turnout.contracts.attention import Attention, AttentionBackend, unpack
from turnout.contracts.batch import IGNORE, Batch, Context, Mask
from turnout.contracts.block import STANDARD_LAYOUT, Output, Recorder, Split
from turnout.contracts.logger import Logger, LoggerBuilder, RunInfo
from turnout.contracts.loss import Head, Loss, LossBuilder
from turnout.contracts.mesh import Layout, Objective, ShardedModel
from turnout.contracts.mixin import Mixin, MixinBuilder
from turnout.contracts.model_config import ModelConfig, RecipeKeys, read_rope, read_windows, write_windows
from turnout.contracts.optimizer import Optimizer, OptimizerBuilder
from turnout.contracts.options import Auto, Options, RecipePath
from turnout.contracts.partitioner import INITIAL_NODES, Partitioner, PartitionerBuilder, Sampling
from turnout.contracts.precision import DTYPE_NAMES, DTYPES, DtypeName, Precision, PrecisionPolicy
from turnout.contracts.resolvable import Resolvable
from turnout.contracts.schedule import Schedule
from turnout.contracts.shape import GATED, ModelShape, RopeScaling
from turnout.contracts.weight import Weight
from turnout.model.attention import TorchAttention
from turnout.model.attention.pieces import Piece
from turnout.model.attention.piecewise import PiecewiseAttention, repeat_heads, sum_heads
from turnout.model.block import BlockBuilder
from turnout.model.branches import (
    MLP,
    SelfAttention,
    input_projection,
    output_projection,
    qk_norms,
    qkv_projection,
    split_branches,
)
from turnout.model.cross_entropy import CrossEntropy
from turnout.model.functions import dropout_mask, gradient_dtype, rotary_angles, rotate, widen
from turnout.model.gpt import GPT
from turnout.model.initial import give_memory
from turnout.model.kernels import (
    ActivationKind,
    AdamRates,
    AdamState,
    DropoutSite,
    Kernels,
    NormWeights,
    Projection,
    Rotation,
    Unavailable,
)
from turnout.model.layers import Dropout, Layer, Linear, Norm, Normal, Residual, Rotary
from turnout.model.local import LocalModel
from turnout.model.mesh import Mesh, MeshBuilder
from turnout.model.random import fold, named_key
from turnout.model.selection import Select, WithKernels

__all__ = [
    "DTYPES",
    "DTYPE_NAMES",
    "GATED",
    "GPT",
    "IGNORE",
    "INITIAL_NODES",
    "MLP",
    "STANDARD_LAYOUT",
    "ActivationKind",
    "AdamRates",
    "AdamState",
    "Architecture",
    "Attention",
    "AttentionBackend",
    "Auto",
    "Batch",
    "BlockBuilder",
    "Context",
    "CrossEntropy",
    "Device",
    "Dropout",
    "DropoutSite",
    "DtypeName",
    "Head",
    "Kernels",
    "Layer",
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
    "ModelConfig",
    "ModelShape",
    "Norm",
    "NormWeights",
    "Normal",
    "Objective",
    "Optimizer",
    "OptimizerBuilder",
    "Options",
    "Output",
    "Partitioner",
    "PartitionerBuilder",
    "Piece",
    "PiecewiseAttention",
    "Precision",
    "PrecisionPolicy",
    "Projection",
    "RecipeKeys",
    "RecipePath",
    "Recorder",
    "Residual",
    "Resolvable",
    "RopeScaling",
    "Rotary",
    "Rotation",
    "RunError",
    "RunInfo",
    "Sampling",
    "Schedule",
    "Select",
    "SelfAttention",
    "ShardedModel",
    "Split",
    "TorchAttention",
    "Unavailable",
    "UserError",
    "Weight",
    "WithKernels",
    "World",
    "cache_folder",
    "divisors",
    "dropout_mask",
    "fold",
    "give_memory",
    "gradient_dtype",
    "input_projection",
    "internals",
    "named_key",
    "output_projection",
    "portion",
    "publish",
    "qk_norms",
    "qkv_projection",
    "read_rope",
    "read_windows",
    "repeat_heads",
    "replacing",
    "rotary_angles",
    "rotate",
    "shipped",
    "split_branches",
    "sum_heads",
    "unpack",
    "widen",
    "write_windows",
]
__all__ += data.__all__
