"""The size of a model, whatever its blocks are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.block import BlockBuilder
from turnout.model.probe import BlockCost, probe_blocks

_SHELL_KEYS = frozenset(
    {"n_layers", "d_model", "seq_len", "max_positions", "vocab_size", "tie_embeddings", "init_std", "window"}
)
"""Those that take effect without a block's help."""


@dataclass(frozen=True)
class ModelCost:
    shape: ModelShape
    blocks: Sequence[BlockCost]
    keys_read: frozenset[str]
    """The fields of the shape that have an effect."""
    carried_width: int
    """Of what passes from block to block."""

    @classmethod
    def of(cls, builder: BlockBuilder, shape: ModelShape, precision: Precision) -> Self:
        blocks, read = probe_blocks(builder, shape, precision)
        shell = _SHELL_KEYS | ({"positions"} if shape.positions == "learned" else set())
        if "head_dim" in read and shape.head_dim * shape.n_heads == shape.d_model:
            shell |= {"n_heads"}
        return cls(shape, blocks, read | shell, shape.d_model * (2 if builder.reads_embedding else 1))

    @property
    def embedding_parameters(self) -> int:
        shape = self.shape
        rows = (1 if shape.tie_embeddings else 2) * shape.vocab_size
        return (rows + (shape.max_positions if shape.positions == "learned" else 0)) * shape.d_model

    @property
    def parameters(self) -> int:
        """All but the final norm's."""
        return self.embedding_parameters + sum(block.parameters for block in self.blocks)

    @property
    def flops_per_token(self) -> int:
        """The matmuls of the forward and the backward pass, with causal attention counted at half."""
        return sum(block.flops for block in self.blocks) + 6 * self.shape.vocab_size * self.shape.d_model
