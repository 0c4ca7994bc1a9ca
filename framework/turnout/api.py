"""What a plugin may use. The built-ins import nothing else from the core.

This module imports torch, so a plugin's hooks should need only `turnout.hookimpl` and `turnout.Component`.
"""

from turnout.arithmetic import divisors, portion
from turnout.contracts.attention import Attention, AttentionBackend, unpack
from turnout.contracts.block import STANDARD_LAYOUT, BlockBuilder, Recorder, Split
from turnout.contracts.logger import Logger, LoggerBuilder, RunInfo
from turnout.contracts.loss import Head, Loss, LossBuilder
from turnout.contracts.mesh import Layout, Mesh, MeshBuilder, Objective, ShardedModel, Weight
from turnout.contracts.mixin import Mixin, MixinBuilder
from turnout.contracts.optimizer import Optimizer, OptimizerBuilder
from turnout.contracts.partitioner import INITIAL_NODES, Partitioner, PartitionerBuilder, Sampling
from turnout.contracts.precision import DTYPE_NAMES, DTYPES, DtypeName, Precision, PrecisionPolicy
from turnout.contracts.resolvable import Resolvable
from turnout.contracts.schedule import Schedule
from turnout.contracts.source import Claim, DataSource, Ids, TokenStream
from turnout.data.cache import cached_file
from turnout.data.documents import TextFormat
from turnout.data.files import list_files, reading, refuse_mixed_splits
from turnout.data.preparation import cached_text
from turnout.data.prepared import MANIFEST, UNFINISHED, open_prepared
from turnout.data.progress import progress
from turnout.data.streams import Concatenation, MappedFile, TokenFile
from turnout.data.tokenizer import Tokenizer, load_tokenizer
from turnout.errors import RunError, UserError
from turnout.hardware import Device, World
from turnout.locations import cache_folder, shipped
from turnout.model.attention import TorchAttention
from turnout.model.attention.pieces import Piece
from turnout.model.attention.piecewise import PiecewiseAttention, repeat_heads, sum_heads
from turnout.model.batch import IGNORE, Batch, Context, Mask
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
from turnout.model.shape import ModelShape
from turnout.plugins.options import Auto, Options, RecipePath

__all__ = [
    "DTYPES",
    "DTYPE_NAMES",
    "GPT",
    "IGNORE",
    "INITIAL_NODES",
    "MANIFEST",
    "STANDARD_LAYOUT",
    "UNFINISHED",
    "Attention",
    "AttentionBackend",
    "Auto",
    "Batch",
    "BlockBuilder",
    "Claim",
    "Concatenation",
    "Context",
    "DataSource",
    "Device",
    "Dropout",
    "DtypeName",
    "Head",
    "Ids",
    "Layout",
    "Linear",
    "LocalModel",
    "Logger",
    "LoggerBuilder",
    "Loss",
    "LossBuilder",
    "MappedFile",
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
    "TextFormat",
    "TokenFile",
    "TokenStream",
    "Tokenizer",
    "TorchAttention",
    "UserError",
    "Weight",
    "World",
    "cache_folder",
    "cached_file",
    "cached_text",
    "divisors",
    "dropout_mask",
    "fold",
    "list_files",
    "load_tokenizer",
    "named_key",
    "open_prepared",
    "portion",
    "progress",
    "reading",
    "refuse_mixed_splits",
    "repeat_heads",
    "rotary_angles",
    "rotate",
    "shipped",
    "sum_heads",
    "unpack",
    "widen",
]
