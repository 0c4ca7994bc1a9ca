"""What `turnout prepare` writes."""

from collections.abc import Sequence
from pathlib import Path

from turnout.api import (
    MANIFEST,
    UNFINISHED,
    Claim,
    DataSource,
    RecipePath,
    Tokenizer,
    TokenStream,
    UserError,
    is_side_file,
    list_files,
    open_prepared,
)


class Prepared(DataSource):
    """A folder of tokens that records its tokenizer and where its documents end."""

    path: RecipePath
    """The folder."""

    @classmethod
    def claim(cls, files: Sequence[Path]) -> Claim:
        return Claim.BY_INDEX if _folders(files) else Claim.NO

    def recorded_tokenizer(self) -> Tokenizer | None:
        return self.open(None).tokenizer

    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        files = [file for file in list_files(self.path) if not is_side_file(file)]
        folders = _folders(files)
        if not folders:
            raise UserError(f"{self.path} has no {MANIFEST}. Make it with `turnout prepare`.")
        if others := [file for file in files if file.parent != folders[0] and folders[0] not in file.parents]:
            raise UserError(
                f"{self.path} holds the prepared folder {folders[0]} and also {others[0]}. "
                "Name one of them, or list each as a source of its own."
            )
        return open_prepared(folders[0])


def _folders(files: Sequence[Path]) -> list[Path]:
    return [file.parent for file in files if file.name in (MANIFEST, UNFINISHED)]
