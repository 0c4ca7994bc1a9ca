"""Raw text and tables, which are prepared on first use and cached."""

from collections.abc import Sequence
from pathlib import Path

from turnout.api import (
    Claim,
    FileSource,
    RawData,
    TextFormat,
    Tokenizer,
    TokenStream,
    UserError,
    cached_documents,
    find_documents,
)


class Text(TextFormat, FileSource):
    """Text, JSON, CSV, Parquet or Arrow, with text or token ids in each row. It is read again only when it changes."""

    @classmethod
    def claim(cls, files: Sequence[Path]) -> Claim:
        return Claim.POSSIBLE

    def documents(self) -> RawData:
        return find_documents(self, self)

    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        raw = self.documents()
        used = {option for documents in raw.inputs for option in documents.options}
        if unused := sorted(self.model_fields_set & TextFormat.model_fields.keys() - used):
            raise UserError(
                f"`{unused[0]}` does not apply to {raw.inputs[0].path}. Leave it out, or, if the suffix misleads, "
                "say what the file holds with `format`: text, json, csv, tsv, parquet or arrow."
            )
        return cached_documents(str(self.path), raw, tokenizer)
