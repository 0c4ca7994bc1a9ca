"""What every source that reads a file, a folder or a glob shares: choosing the files that are its data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from turnout.base.errors import UserError
from turnout.contracts.options import RecipePath
from turnout.contracts.source import DataSource
from turnout.data.files import is_side_file, list_files, root_of
from turnout.data.prepared import MANIFEST, UNFINISHED
from turnout.data.splits import files_of_split, refuse_mixed_splits

_LISTED = 8


@dataclass(frozen=True)
class Selection:
    """The files to read, in order."""

    files: Sequence[Path]
    notes: Sequence[str]
    """Which other files were left out."""


class FileSource(DataSource):
    """A source whose data is some of the files that a path stands for."""

    path: RecipePath
    """A file, a folder or a glob."""
    split: Annotated[str, Field(min_length=1)] | None = None
    """Read only the files that are named for this split, such as `train`, `validation` or `test`."""

    def select(self, choose: Callable[[Sequence[Path]], Sequence[Path]]) -> Selection:
        """`choose` picks the data from what is left without side files. A file that is named itself is never one."""
        found = list_files(self.path)
        prepared = {file.parent for file in found if file.name in (MANIFEST, UNFINISHED)}
        candidates = [file for file in found if not is_side_file(file) and file.parent not in prepared]
        if not candidates and self.path.is_dir():
            raise UserError(f"{self.path} holds no data, only files such as {found[0].name}. Check the path.")
        data = choose(candidates or found)
        return Selection(self.of_split(data), self.left_out(sorted(set(found) - set(data))))

    def of_split(self, files: Sequence[Path]) -> Sequence[Path]:
        if self.split is not None:
            return files_of_split(self.path, files, self.split)
        refuse_mixed_splits(self.path, files)
        return files

    def left_out(self, files: Sequence[Path]) -> list[str]:
        """A note that lists these files, if there are any."""
        names = ", ".join(str(file.relative_to(root_of(self.path))) for file in files[:_LISTED])
        rest = ", ..." if len(files) > _LISTED else "."
        return [f"{self.path}: left out {len(files):,} file(s) that are not its data: {names}{rest}"] if files else []
