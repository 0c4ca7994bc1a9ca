"""The shell around the blocks: embeddings, the final norm, the output projection and the loss."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from turnout.contracts.attention import Attention, AttentionBackend
from turnout.contracts.batch import Batch, Context, Mask
from turnout.contracts.block import BlockBuilder
from turnout.contracts.loss import Head, Loss
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.layers import Embedding

VOCABULARY_MULTIPLE = 64
"""Matrix units want the output projection's rows in multiples of this."""


class GPT(nn.Module):
    """A decoder-only language model. Its three phases are methods, so that a pipeline can run them apart."""

    def __init__(
        self,
        shape: ModelShape,
        precision: Precision,
        block: BlockBuilder,
        backend: AttentionBackend,
        loss: Loss,
    ) -> None:
        super().__init__()
        self.shape, self.precision, self.loss = shape, precision, loss
        self.tokens = Embedding(shape.vocab_size, shape)
        self.positions = Embedding(shape.max_positions, shape) if shape.positions == "learned" else None
        self.dropout = block.dropout(shape.dropout, site=0)
        # Keyed by layer, so that names stay the same when a rank holds only some of the layers.
        self.blocks = nn.ModuleDict(
            {str(n): block.build(shape, n, Attention(backend, n)) for n in range(shape.n_layers)}
        )
        self.norm = block.norm(shape)
        self.output = None if shape.tie_embeddings else Embedding(shape.vocab_size, shape)

    def forward(self, batch: Batch, grad: Tensor | None = None) -> Tensor:
        """The sum of the batch's token losses. `grad` is the gradient that the sum will get, if any."""
        context = self.context(batch)
        x = self.transform(self.embed(batch.tokens, context), context, self.blocks.values())
        return self.score(self.norm(x), self.head(self.projection), batch.labels, grad)

    def context(self, batch: Batch) -> Context:
        return Context(batch.positions, batch.positions, Mask(starts=batch.starts), self.precision.compute, batch.keys)

    def embed(self, tokens: Tensor, context: Context) -> Tensor:
        """(batch, length) ids to the (batch, rows, d_model) residual stream."""
        x = self.tokens(tokens)
        if self.positions is not None:
            x = x + self.positions(context.stream_positions)
        dropped: Tensor = self.dropout(x, context)
        return dropped.to(self.precision.residual)

    def transform(self, x: Tensor, context: Context, blocks: Iterable[nn.Module]) -> Tensor:
        """Pass the residual stream through some of the blocks."""
        with self._autocast(x):
            for block in blocks:
                x = block(x, context)
        return x

    def score(self, normed: Tensor, head: Head, labels: Tensor, grad: Tensor | None) -> Tensor:
        """The loss sum from the final norm's (batch, length, d_model) output."""
        return self.loss(normed.flatten(0, 1).to(self.precision.compute), head, labels.flatten(), grad)

    @property
    def tables(self) -> list[Embedding]:
        """Those that `embed` reads."""
        return [self.tokens] if self.positions is None else [self.tokens, self.positions]

    def add_rows_in_place(self, device_type: str) -> None:
        """Set `Embedding.in_place` where one process can use it. A GPU would add the rows in no fixed order."""
        for table in self.tables:
            table.in_place = device_type == "cpu" and self.precision.reduction == torch.float32

    @property
    def projection(self) -> Tensor:
        """The (vocab_size, d_model) output weights. Tied ones are one parameter, which nothing can untie."""
        return (self.tokens if self.output is None else self.output).weight

    def head(self, projection: Tensor) -> Head:
        """Output weights as a loss takes them.

        Padding is added here and never stored, so no optimizer, checkpoint or export can see it.
        """
        weight = projection.to(self.precision.compute)
        padding = -len(weight) % VOCABULARY_MULTIPLE
        return Head(F.pad(weight, (0, 0, 0, padding)) if padding else weight, len(weight))

    def _autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        narrow = self.precision.compute.itemsize < 4
        return torch.autocast(x.device.type, self.precision.compute if narrow else None, enabled=narrow)
