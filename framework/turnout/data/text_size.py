"""How much text some tokens stand for."""

import numpy as np

from turnout.data.corpus import Data

_COUNTED_AT_ONCE = 2**22


def validation_bytes(data: Data) -> int | None:
    """The length in UTF-8 of the tokens that have a loss, if a tokenizer says what they stand for."""
    if data.tokenizer is None:
        return None
    sizes = np.pad(data.tokenizer.token_bytes(), (0, data.vocab_size - data.tokenizer.vocab_size))
    return sum(
        int(sizes[span.stream.read(start, min(start + _COUNTED_AT_ONCE, span.stop))].sum())
        for span in data.validation
        for start in range(span.start + 1, span.stop, _COUNTED_AT_ONCE)
    )
