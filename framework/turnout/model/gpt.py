"""The shell around the blocks: embeddings, the final norm, the output projection and the loss."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from turnout.contracts.attention import Attention, AttentionBackend
from turnout.contracts.batch import IGNORE, Batch, Context, Mask
from turnout.contracts.loss import Head, LossBuilder
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.block import BlockBuilder
from turnout.model.cross_entropy import CrossEntropy, on_labeled
from turnout.model.embedding import Embedding
from turnout.model.layers import use_kernels
from turnout.model.selection import WithKernels
from turnout.model.terms import Terms

VOCABULARY_MULTIPLE = 64
"""Matrix units want the output projection's rows in multiples of this."""


class GPT(nn.Module):
    """A decoder-only language model. Its three phases are methods, so that a pipeline can run them apart."""

    step: Tensor
    """What blocks get as `context.step`."""
    skips_unlabeled = False
    """Whether the loss gets only the tokens that have a label. Its shapes then change from batch to batch."""

    def __init__(
        self,
        shape: ModelShape,
        precision: Precision,
        block: BlockBuilder,
        backend: AttentionBackend,
        loss: LossBuilder,
    ) -> None:
        super().__init__()
        self.shape, self.precision, self.loss, self.terms = shape, precision, loss.build(), Terms()
        self.reads_embedding, self.logit_cap = block.reads_embedding, block.logit_cap()
        self._validation_kernels = (loss if isinstance(loss, WithKernels) else block).runs_on
        self.register_buffer("step", torch.tensor(0), persistent=False)
        self.tokens = Embedding(shape.vocab_size, shape)
        self.positions = Embedding(shape.max_positions, shape) if shape.positions == "learned" else None
        self.dropout = block.dropout(shape.dropout, site=0)
        # Keyed by layer, so that names stay the same when a rank holds only some of the layers.
        self.blocks = nn.ModuleDict(
            {str(n): block.build(shape, n, Attention(backend, n, shape.window_of(n))) for n in range(shape.n_layers)}
        )
        self.norm = block.norm(shape)
        self.output = None if shape.tie_embeddings else Embedding(shape.vocab_size, shape)
        use_kernels(self, block.runs_on)

    def forward(self, batch: Batch, grad: Tensor | None = None) -> Tensor:
        """The sum of the batch's token losses. `grad` is the gradient that the sum will get, if any."""
        context = self.context(batch)
        x = self.embed(batch.tokens, context)
        x = self.transform(x, self.with_embedding(context, x), self.blocks.values(), grad)
        return self.score(self.norm(x), self.head(self.projection), batch.labels, context, grad)

    def context(self, batch: Batch) -> Context:
        mask, positions = Mask(starts=batch.starts), batch.positions
        return Context(
            positions,
            positions,
            mask,
            self.precision.compute,
            batch.keys,
            tokens=batch.tokens,
            step=self.step,
            labeled=batch.labels != IGNORE,
        )

    def with_embedding(self, context: Context, embedding: Tensor) -> Context:
        """The context for the blocks, given what `embed` returned."""
        return replace(context, embedding=embedding) if self.reads_embedding else context

    def embed(self, tokens: Tensor, context: Context) -> Tensor:
        """(batch, length) ids to the (batch, rows, d_model) residual stream."""
        x = self.tokens(tokens)
        if self.positions is not None:
            x = x + self.positions(context.stream_positions)
        dropped: Tensor = self.dropout(x, context)
        return dropped.to(self.precision.residual)

    def transform(self, x: Tensor, context: Context, blocks: Iterable[nn.Module], grad: Tensor | None = None) -> Tensor:
        """Pass the residual stream through some of the blocks."""
        with autocast(self.precision, x.device.type):
            for block in blocks:
                x = self.terms.gather(block(x, context), context, grad)
        return x

    def score(self, normed: Tensor, head: Head, labels: Tensor, context: Context, grad: Tensor | None) -> Tensor:
        """The loss sum from the final norm's (batch, length, d_model) output.

        Outside autograd it is plain cross-entropy, so that no loss plugin can change a validation loss.
        """
        loss = self.loss if torch.is_grad_enabled() else CrossEntropy.on(self._validation_kernels, normed.device.type)
        if self.skips_unlabeled:
            loss = partial(on_labeled, loss)
        hidden = normed.flatten(0, 1).to(self.precision.compute)
        return self.terms.gather(loss(hidden, head, labels.flatten(), grad), context, grad)

    @property
    def embeddings(self) -> list[Embedding]:
        """Those that `embed` reads."""
        return [self.tokens] if self.positions is None else [self.tokens, self.positions]

    def add_rows_in_place(self, device_type: str) -> None:
        """Set `Embedding.in_place` where one process can use it. A GPU would add the rows in no fixed order."""
        for embedding in self.embeddings:
            embedding.in_place = device_type == "cpu" and self.precision.reduction == torch.float32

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
        return Head(F.pad(weight, (0, 0, 0, padding)) if padding else weight, len(weight), cap=self.logit_cap)


def autocast(precision: Precision, device_type: str) -> AbstractContextManager[Any]:
    """The mode in which blocks run."""
    narrow = precision.compute.itemsize < 4
    return torch.autocast(device_type, precision.compute if narrow else None, enabled=narrow)
