"""From a path that a user typed to the files that it stands for."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from turnout.base.errors import UserError
from turnout.base.storage import reading

_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|val|valid|validation|test)(?![a-z])")


def list_files(path: Path) -> list[Path]:
    """The file itself, or the files in a folder or matching a glob, sorted. Hidden ones count only when named."""
    with reading(path):
        matches = [path] if path.exists() else _matches(path)
        files = sorted({file for match in matches for file in _walk(match, ())})
    if not files:
        problem = "holds no files" if matches else "does not exist" if glob.escape(path.name) == path.name else None
        raise UserError(f"{path} {problem or 'matches no files'}. Check the path.")
    return files


def _matches(pattern: Path) -> list[Path]:
    # What exists is taken literally, so a folder may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.exists())
    return [root / match for match in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)]  # noqa: PTH207


def _walk(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(f"{path} is a broken link, a pipe or a device. Data must be in ordinary files.")
    elif (real := path.resolve()) not in above:
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _walk(child, (*above, real))


def refuse_mixed_splits(path: Path, files: Sequence[Path]) -> None:
    """Refuse a folder that holds training and held-out files side by side, as reading it all would leak."""
    if not path.is_dir():
        return
    splits = [_SPLIT.search(str(file.relative_to(path)).lower()) for file in files]
    train = [file for file, split in zip(files, splits, strict=True) if split and split[1]]
    held_out = [file for file, split in zip(files, splits, strict=True) if split and not split[1]]
    if train and held_out and 2 * (len(train) + len(held_out)) > len(files):
        raise UserError(
            f"{path} holds both training and held-out files, such as {train[0].relative_to(path)} and "
            f"{held_out[0].relative_to(path)}. Name one kind with a glob, such as '{path / '*train*'}', "
            f"or all of them with '{path / '*'}'."
        )
