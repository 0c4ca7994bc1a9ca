"""Tell from their names which split some files belong to, as the Hugging Face Hub does."""

import re
from collections.abc import Sequence
from pathlib import Path

from turnout.base.errors import UserError
from turnout.data.files import root_of

_WORDS = {
    "train": "train|training",
    "validation": "val|valid|validation|dev|held[-_]?out|hold[-_]?out",
    "test": "test|testing|eval|evaluation",
}
_SPLIT = re.compile(f"(?<![a-z])(?:{'|'.join(f'(?P<{split}>{words})' for split, words in _WORDS.items())})(?![a-z])")
_DATASET_DICT = "dataset_dict.json"


def files_of_split(path: Path, files: Sequence[Path], split: str) -> list[Path]:
    """Those of a path's files that have the split's name as a word in their own, or in their folder's."""
    names, wanted = _names(path, files), split.lower()
    if usual := _SPLIT.fullmatch(wanted):
        chosen = [file for file, name in names.items() if _split_of(name) == usual.lastgroup]
        # Where there are both a `dev` and a `validation`, each word means its own.
        chosen = [file for file in chosen if _has_word(names[file], wanted)] or chosen
    else:
        chosen = [file for file, name in names.items() if _has_word(name, wanted)]
    if not chosen:
        found = sorted(filter(None, set(map(_split_of, names.values()))))
        remedy = f"It has: {', '.join(found)}." if found else "Leave `split` out, or name the files with a glob."
        raise UserError(f"{path} has no files of the split '{split}'. {remedy}")
    return chosen


def refuse_mixed_splits(path: Path, files: Sequence[Path]) -> None:
    """Refuse a folder that holds training and held-out files side by side, as reading it all would leak."""
    if path.is_dir() and (pair := _mixed(path, files)):
        first, second = (file.relative_to(path) for file in pair)
        raise UserError(
            f"{path} holds both training and held-out files, such as {first} and {second}. Choose one split with "
            f"{{path: ..., split: train}} or --split, or take all of them with '{path / '*'}'."
        )


def _mixed(path: Path, files: Sequence[Path]) -> tuple[Path, Path] | None:
    """Two files of different splits, unless their names look like chance, as among the titles of many books."""
    if (path / _DATASET_DICT).exists() and files[0].parent != files[-1].parent:
        return files[0], files[-1]
    names = _names(path, files)
    train = [file for file, name in names.items() if _split_of(name) == "train"]
    held_out = [file for file, name in names.items() if _split_of(name) not in ("train", None)]
    if train and held_out and 2 * (len(train) + len(held_out)) > len(files):
        return train[0], held_out[0]
    patterns = {file: re.sub(r"\d+", "", _SPLIT.sub("*", names[file])) for file in (*train, *held_out)}
    trained = {patterns[file]: file for file in train}
    return next(((trained[patterns[file]], file) for file in held_out if patterns[file] in trained), None)


def _names(path: Path, files: Sequence[Path]) -> dict[Path, str]:
    root = root_of(path)
    return {file: str(file.relative_to(root)).lower() for file in files}


def _split_of(name: str) -> str | None:
    return match.lastgroup if (match := _SPLIT.search(name)) else None


def _has_word(name: str, word: str) -> bool:
    return re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", name) is not None
