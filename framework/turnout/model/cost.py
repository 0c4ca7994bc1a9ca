"""The size of a model, whatever its blocks are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.block import BlockBuilder
from turnout.model.probe import BlockCost, probe_blocks
from turnout.model.tuning import UNTUNED, Tuning

_SHELL_KEYS = frozenset(
    {"n_layers", "d_model", "seq_len", "max_positions", "vocab_size", "tie_embeddings", "init_std", "window"}
)
"""Those that take effect without a block's help."""


@dataclass(frozen=True)
class ModelCost:
    shape: ModelShape
    embeddings: BlockCost
    """With the output projection."""
    blocks: Sequence[BlockCost]
    keys_read: frozenset[str]
    """The fields of the shape that have an effect."""
    carried_width: int
    """Of what passes from block to block."""

    @classmethod
    def of(cls, builder: BlockBuilder, shape: ModelShape, precision: Precision, tuning: Tuning = UNTUNED) -> Self:
        blocks, read = probe_blocks(builder, shape, precision, tuning)
        shell = _SHELL_KEYS | ({"positions"} if shape.positions == "learned" else set())
        if "head_dim" in read and shape.head_dim * shape.n_heads == shape.d_model:
            shell |= {"n_heads"}
        width = shape.d_model * (2 if builder.reads_embedding else 1)
        return cls(shape, _embedding_cost(shape, tuning), blocks, read | shell, width)

    @property
    def parameters(self) -> int:
        """All but the final norm's."""
        return sum(part.parameters for part in (self.embeddings, *self.blocks))

    @property
    def inactive_parameters(self) -> int:
        """Those of the experts that a token does not go to."""
        mixtures = (mixture for block in self.blocks for mixture in block.mixtures)
        return sum(each.parameters * (each.experts - each.active) // each.experts for each in mixtures)

    @property
    def flops_per_token(self) -> int:
        """The matmuls of the forward and the backward pass, with causal attention counted at half."""
        return sum(part.flops for part in (self.embeddings, *self.blocks))


def _embedding_cost(shape: ModelShape, tuning: Tuning) -> BlockCost:
    head = "tokens.weight" if shape.tie_embeddings else "output.weight"
    rows = dict.fromkeys(("tokens.weight", head), shape.vocab_size)
    rows["positions.weight"] = shape.max_positions if shape.positions == "learned" else 0
    total = shape.d_model * sum(rows.values())
    fixed = shape.d_model * sum(count for name, count in rows.items() if tuning.freezes(name))
    flops = (4 if tuning.freezes(head) else 6) * shape.vocab_size * shape.d_model
    return BlockCost(total, total - fixed, fixed, flops, kept=0)
