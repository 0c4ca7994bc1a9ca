"""Raw text, which is prepared on first use and cached."""

from collections.abc import Sequence
from pathlib import Path

from turnout.api import (
    Claim,
    DataSource,
    RecipePath,
    TextFormat,
    Tokenizer,
    TokenStream,
    cached_text,
    list_files,
    load_tokenizer,
    refuse_mixed_splits,
)


class Text(TextFormat, DataSource):
    """Text, JSON Lines or Parquet, plain or compressed. It is tokenized again only when it changes."""

    path: RecipePath
    """A file, a folder or a glob."""

    @classmethod
    def claim(cls, files: Sequence[Path]) -> Claim:
        return Claim.POSSIBLE

    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        files = list_files(self.path)
        refuse_mixed_splits(self.path, files)
        return cached_text(str(self.path), files, self, tokenizer or load_tokenizer("bytes"))
