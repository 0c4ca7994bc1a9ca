"""What the formats with one array of ids in each file share."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from turnout.api import (
    Claim,
    Concatenation,
    DataSource,
    RecipePath,
    Tokenizer,
    TokenStream,
    list_files,
    reading,
    refuse_mixed_splits,
)


class Shards(DataSource):
    """Files with one suffix, read end to end in the order of their names."""

    suffix: ClassVar[str]

    path: RecipePath
    """A file, a folder or a glob."""

    @abstractmethod
    def open_file(self, path: Path, tokenizer: Tokenizer | None) -> TokenStream:
        """One of the files."""

    @classmethod
    def claim(cls, files: Sequence[Path]) -> Claim:
        return Claim.BY_SUFFIX if any(file.suffix.lower() == cls.suffix for file in files) else Claim.NO

    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        found = list_files(self.path)
        # A recipe that names this source may give it files with any suffix.
        files = [file for file in found if file.suffix.lower() == self.suffix] or found
        refuse_mixed_splits(self.path, files)
        with reading(self.path):
            stream = Concatenation(str(self.path), [self.open_file(file, tokenizer) for file in files])
        if others := sorted(set(found) - set(files)):
            stream.notes = [f"{self.path}: left out {len(others)} file(s) not {self.suffix}, such as {others[0].name}."]
        return stream
