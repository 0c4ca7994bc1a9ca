"""From a path that a user typed to the files that it stands for."""

__lazy_modules__ = ["fsspec.utils"]

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from fsspec.utils import glob_translate

from turnout.base.errors import UserError
from turnout.base.remote import RemotePath
from turnout.base.storage import reading

_SIDE_FILE = re.compile(
    r"""
    # For people.
      (readme|licen[cs]e|copying|notice|citation|changelog|authors|dataset_?card)(\.(md|txt|rst|cff|html))?
    | (readme|licen[cs]e)[-._][\w.-]*\.(md|rst) | licen[cs]e[-._](mit|apache|cc)[\w.-]*
    # Descriptions and indexes.
    | (dataset_(infos?|dict)|state|index|meta|metadata|manifest|stats|schema|croissant|config)\.(json|ya?ml|pkl)
    | (meta|metadata|manifest|stats)\.(txt|csv|tsv|jsonl) | info\.json | index\.(csv|tsv)
    | .*(\.idx\.(npy|info) | _indexmap_.*\.npy | -(document|sample|shuffle)_index\.npy | Dataset-.*description\.txt)
    | (tokenizer|tokenizer_config|special_tokens_map|vocab)\.json
    | .*\.(idx|index|metadata|meta\.json|metadata\.json|stats\.json|ds\.loss)
    # Checksums and markers.
    | (md5|sha\d*|check)sums?(\.\w+)? | .*\.(crc|md5|sha\d*|lock|done)
    | _(success|done|metadata|common_metadata|(committed|started)_.*)
    # What editors, file managers, downloads and `datasets` leave behind.
    | thumbs\.db | desktop\.ini | icon\r | .*~ | \#.*\# | ~\$.* | .*:zone\.identifier
    | .*\.(bak|orig|swp|tmp|part|partial|incomplete|crdownload|pyc)
    | cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow
    """,
    re.VERBOSE | re.IGNORECASE,
)


def list_files(path: Path) -> list[Path]:
    """The file itself, or the files in a folder or matching a glob, sorted. Hidden ones count only when named."""
    with reading(path):
        if isinstance(path, RemotePath):
            matches = files = _objects(path)
        else:
            matches = [path] if path.exists() else _matches(path)
            files = sorted({file for match in matches for file in _walk(match, ())})
    if not files:
        problem = "holds no files" if matches else "does not exist" if glob.escape(path.name) == path.name else None
        raise UserError(f"{path} {problem or 'matches no files'}. Check the path.")
    return files


def is_side_file(path: Path) -> bool:
    """Whether the name is one that is found beside data and is not data, such as a README, an index or a marker."""
    return _SIDE_FILE.fullmatch(path.name) is not None


def root_of(path: Path) -> Path:
    """The folder itself, or the deepest one that holds a file or all that a glob matches."""
    if isinstance(path, RemotePath):
        literal = next(folder for folder in (path, *path.parents) if not glob.has_magic(str(folder)))
        return literal.parent if literal.is_file() else literal
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def _objects(path: RemotePath) -> list[Path]:
    """One listing finds them, and then answers every question about them and their neighbours."""
    if not glob.has_magic(str(path)):
        if path.is_file():
            return [path]
        if not (files := path.walk_files()):
            return [tokens] if beside(path, ".idx").is_file() and (tokens := beside(path, ".bin")).is_file() else []
        return sorted(file for file in files if not any(part[0] == "." for part in file.parts[len(path.parts) :]))
    root = root_of(path)
    assert isinstance(root, RemotePath)
    pattern = re.compile(glob_translate("/".join(path.parts[len(root.parts) :])))
    named = {file: file.parts[len(root.parts) :] for file in root.walk_files()}
    visible = ((file, parts) for file, parts in named.items() if not any(part[0] == "." for part in parts))
    return sorted(
        file for file, parts in visible if any(pattern.match("/".join(parts[: n + 1])) for n in range(len(parts)))
    )


def beside(path: Path, ending: str) -> Path:
    """The file whose name is this one's with an ending added."""
    return path.with_name(path.name + ending)


def _matches(pattern: Path) -> list[Path]:
    # Megatron names a pair of files by what they have in common.
    if Path(f"{pattern}.idx").is_file() and (tokens := Path(f"{pattern}.bin")).is_file():
        return [tokens]
    # What exists is taken literally, so a folder may have brackets in its name.
    root = root_of(pattern)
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
