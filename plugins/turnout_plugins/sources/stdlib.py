"""Text that every machine has, so that a first run needs no download."""

import sysconfig
from pathlib import Path
from typing import Annotated

from pydantic import Field

from turnout.api import DataSource, TextFormat, Tokenizer, TokenStream, UserError, cached_text, load_tokenizer


class Stdlib(DataSource):
    """The modules of Python's standard library in alphabetical order, each as a document."""

    megabytes: Annotated[float, Field(gt=0)] = 1.0
    """Take modules until there is this much text, or there are no more."""

    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        folder = Path(sysconfig.get_path("stdlib"))
        files, size = [], 0
        for file in sorted(folder.glob("[a-z]*.py")):
            if size < self.megabytes * 1e6:
                files.append(file)
                size += file.stat().st_size
        if not files:
            raise UserError(f"This Python has no source files in {folder}. Name a text file instead.")
        return cached_text("Python's standard library", files, TextFormat(), tokenizer or load_tokenizer("bytes"))
