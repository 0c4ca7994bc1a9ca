"""What a plugin may use. The built-ins import nothing else from the core.

Most of these names import torch, so a plugin's hooks should need only `turnout.hookimpl` and `turnout.Component`.
"""

__lazy_modules__ = [
    "turnout.base.hardware",
    "turnout.base.internals",
    "turnout.base.transfer",
    "turnout.commands.tasks.suite",
    "turnout.contracts.architecture",
    "turnout.contracts.attention",
    "turnout.contracts.batch",
    "turnout.contracts.block",
    "turnout.contracts.callback",
    "turnout.contracts.conversation",
    "turnout.contracts.logger",
    "turnout.contracts.loss",
    "turnout.contracts.mesh",
    "turnout.contracts.mixin",
    "turnout.contracts.model_config",
    "turnout.contracts.optimizer",
    "turnout.contracts.options",
    "turnout.contracts.partitioner",
    "turnout.contracts.precision",
    "turnout.contracts.resolvable",
    "turnout.contracts.schedule",
    "turnout.contracts.shape",
    "turnout.contracts.weight",
    "turnout.model.adapter",
    "turnout.model.attention",
    "turnout.model.attention.pieces",
    "turnout.model.attention.piecewise",
    "turnout.model.block",
    "turnout.model.branches",
    "turnout.model.cross_entropy",
    "turnout.model.experts",
    "turnout.model.functions",
    "turnout.model.gpt",
    "turnout.model.initial",
    "turnout.model.kernels",
    "turnout.model.layers",
    "turnout.model.local",
    "turnout.model.mesh",
    "turnout.model.quantized",
    "turnout.model.quantizer",
    "turnout.model.random",
    "turnout.model.routing",
    "turnout.model.selection",
    "turnout.model.tallies",
    "turnout.model.tuning",
]

import turnout.base.internals as internals
from turnout.base.arithmetic import divisors, portion
from turnout.base.errors import RunError, UserError
from turnout.base.hardware import Device, World
from turnout.base.locations import cache_folder, shipped
from turnout.base.progress import progress
from turnout.base.storage import publish, reading, replacing, signature
from turnout.base.transfer import on_host, to_device
from turnout.commands.tasks.suite import TaskSuite
from turnout.contracts.architecture import Architecture
from turnout.contracts.attention import Attention, AttentionBackend, unpack
from turnout.contracts.batch import IGNORE, Batch, Context, Mask
from turnout.contracts.block import STANDARD_LAYOUT, Output, Recorder, Split, Tally, on_tensor
from turnout.contracts.callback import Callback, PeriodicCallback, Run, RunOutline, Score, Tensors, TextModel
from turnout.contracts.conversation import Conversation
from turnout.contracts.logger import Logger, LoggerBuilder, RunInfo
from turnout.contracts.loss import Head, Loss, LossBuilder
from turnout.contracts.mesh import Layout, Objective, ShardedModel
from turnout.contracts.mixin import Mixin, MixinBuilder
from turnout.contracts.model_config import ModelConfig, RecipeKeys, read_rope, read_windows, write_windows
from turnout.contracts.optimizer import Optimizer, OptimizerBuilder
from turnout.contracts.options import Auto, OneOrMore, Options, RecipePath
from turnout.contracts.partitioner import INITIAL_NODES, Partitioner, PartitionerBuilder, Sampling
from turnout.contracts.precision import DTYPE_NAMES, DTYPES, DtypeName, Precision, PrecisionPolicy
from turnout.contracts.resolvable import Resolvable
from turnout.contracts.schedule import Schedule
from turnout.contracts.shape import GATED, ModelShape, RopeScaling
from turnout.contracts.source import Claim, DataSource, Documents, Ids, Part, RawData, TokenStream
from turnout.contracts.tokenizer import Tokenizer
from turnout.contracts.weight import Weight
from turnout.data.cache import cached_file, content_hash
from turnout.data.compressed import decompressed
from turnout.data.documents import RowDocuments, TextFormat
from turnout.data.file_source import FileSource
from turnout.data.files import is_side_file, list_files
from turnout.data.formats import Guess, guess_by_signature
from turnout.data.pieces import current_pieces
from turnout.data.prepared import MANIFEST, UNFINISHED, open_prepared
from turnout.data.rows import Choose, Rows
from turnout.data.splits import refuse_mixed_splits
from turnout.data.streams import Concatenation, Deferred, MappedFile, TokenFile, release_pages
from turnout.data.text_cache import cached_documents, cached_text
from turnout.data.text_source import find_documents
from turnout.data.tokenizer import load_tokenizer
from turnout.model.adapter import Adapter, AdapterBuilder, InputDropout, LowRank, ProjectionPart, Target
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
from turnout.model.experts import (
    Compute,
    Experts,
    GroupedLinear,
    TokenExchange,
    expert_parameters,
    experts_in,
    experts_to_deal,
    split_experts,
)
from turnout.model.functions import dropout_mask, gradient_dtype, matmul_dtype, rotary_angles, rotate, widen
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
from turnout.model.quantized import Quantized
from turnout.model.quantizer import WEIGHT, Quantizer
from turnout.model.random import fold, named_key
from turnout.model.routing import ExpertWeights, Groups, Routing, Scoring, group_sizes
from turnout.model.selection import Select, WithKernels
from turnout.model.tallies import Tallying
from turnout.model.tuning import cut_axes

__all__ = [
    "DTYPES",
    "DTYPE_NAMES",
    "GATED",
    "GPT",
    "IGNORE",
    "INITIAL_NODES",
    "MANIFEST",
    "MLP",
    "STANDARD_LAYOUT",
    "UNFINISHED",
    "WEIGHT",
    "ActivationKind",
    "AdamRates",
    "AdamState",
    "Adapter",
    "AdapterBuilder",
    "Architecture",
    "Attention",
    "AttentionBackend",
    "Auto",
    "Batch",
    "BlockBuilder",
    "Callback",
    "Choose",
    "Claim",
    "Compute",
    "Concatenation",
    "Context",
    "Conversation",
    "CrossEntropy",
    "DataSource",
    "Deferred",
    "Device",
    "Documents",
    "Dropout",
    "DropoutSite",
    "DtypeName",
    "ExpertWeights",
    "Experts",
    "FileSource",
    "GroupedLinear",
    "Groups",
    "Guess",
    "Head",
    "Ids",
    "InputDropout",
    "Kernels",
    "Layer",
    "Layout",
    "Linear",
    "LocalModel",
    "Logger",
    "LoggerBuilder",
    "Loss",
    "LossBuilder",
    "LowRank",
    "MappedFile",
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
    "OneOrMore",
    "Optimizer",
    "OptimizerBuilder",
    "Options",
    "Output",
    "Part",
    "Partitioner",
    "PartitionerBuilder",
    "PeriodicCallback",
    "Piece",
    "PiecewiseAttention",
    "Precision",
    "PrecisionPolicy",
    "Projection",
    "ProjectionPart",
    "Quantized",
    "Quantizer",
    "RawData",
    "RecipeKeys",
    "RecipePath",
    "Recorder",
    "Residual",
    "Resolvable",
    "RopeScaling",
    "Rotary",
    "Rotation",
    "Routing",
    "RowDocuments",
    "Rows",
    "Run",
    "RunError",
    "RunInfo",
    "RunOutline",
    "Sampling",
    "Schedule",
    "Score",
    "Scoring",
    "Select",
    "SelfAttention",
    "ShardedModel",
    "Split",
    "Tally",
    "Tallying",
    "Target",
    "TaskSuite",
    "Tensors",
    "TextFormat",
    "TextModel",
    "TokenExchange",
    "TokenFile",
    "TokenStream",
    "Tokenizer",
    "TorchAttention",
    "Unavailable",
    "UserError",
    "Weight",
    "WithKernels",
    "World",
    "cache_folder",
    "cached_documents",
    "cached_file",
    "cached_text",
    "content_hash",
    "current_pieces",
    "cut_axes",
    "decompressed",
    "divisors",
    "dropout_mask",
    "expert_parameters",
    "experts_in",
    "experts_to_deal",
    "find_documents",
    "fold",
    "give_memory",
    "gradient_dtype",
    "group_sizes",
    "guess_by_signature",
    "input_projection",
    "internals",
    "is_side_file",
    "list_files",
    "load_tokenizer",
    "matmul_dtype",
    "named_key",
    "on_host",
    "on_tensor",
    "open_prepared",
    "output_projection",
    "portion",
    "progress",
    "publish",
    "qk_norms",
    "qkv_projection",
    "read_rope",
    "read_windows",
    "reading",
    "refuse_mixed_splits",
    "release_pages",
    "repeat_heads",
    "replacing",
    "rotary_angles",
    "rotate",
    "shipped",
    "signature",
    "split_branches",
    "split_experts",
    "sum_heads",
    "to_device",
    "unpack",
    "widen",
    "write_windows",
]
