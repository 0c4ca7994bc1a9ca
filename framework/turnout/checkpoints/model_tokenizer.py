"""The tokenizer with which a trained model generates or is exported."""

import warnings

from turnout.checkpoints.pretrained import Pretrained
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.agreement import choose_tokenizer


def tokenizer_for(model: Pretrained, reference: str) -> Tokenizer | None:
    """The one that the user names, or for `auto` the model's own."""
    tokenizer, rows = choose_tokenizer(model.tokenizer, reference), model.shape.vocab_size
    if tokenizer is not None and tokenizer is not model.tokenizer and tokenizer.vocab_size > rows:
        # Token files that name no tokenizer give a vocabulary that ends at their largest id.
        warnings.warn(
            f"The tokenizer '{tokenizer.name}' has {tokenizer.vocab_size:,} ids, and the model only {rows:,}.",
            stacklevel=2,
        )
    return tokenizer
