"""Choose which of a path's files hold its text or its rows."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from turnout.base.errors import UserError
from turnout.base.storage import reading
from turnout.base.units import size
from turnout.contracts.source import RawData
from turnout.data.compressed import suffixes
from turnout.data.decoding import encoding_of, read_head
from turnout.data.documents import TextFormat, format_of, open_documents
from turnout.data.file_source import FileSource
from turnout.data.formats import format_by_name, guess_by_signature, guess_rows, is_binary

_STATE = "state.json"
"""Where `datasets` lists the files that it saved."""
_FEW_BYTES = 2**16
_PROSE = (".txt", ".text", ".md", ".rst")
_TOOLS = (".py", ".sh", ".ipynb", ".log", ".yaml", ".yml", ".toml", ".ini", ".cfg")


def find_documents(source: FileSource, form: TextFormat) -> RawData:
    """The documents of a source's files, without those that are not data."""
    selection = source.select(partial(_data_among, source.path, form))
    return RawData([open_documents(file, form) for file in selection.files], selection.notes)


def _data_among(path: Path, form: TextFormat, files: Sequence[Path]) -> Sequence[Path]:
    """A file of unknown kind is data if it is text, unless it is prose beside tables, as a script or a note is."""
    if len(files) == 1 and not path.is_dir():
        return files
    files = _as_saved(files)
    # A format that the user names does not make an image or an archive one of its files.
    formats = {file: format_by_name(file) or format_of(file, TextFormat()) for file in files}
    beside_tables = form.format == "auto" and bool(set(formats.values()) - {"text", None})
    others = {file for file in files if formats[file] is None and _is_foreign(file, form, beside_tables)}
    if not (data := [file for file in files if file not in others]):
        return files  # Reading the first says what it is.
    with reading(path):
        sizes = {file: file.stat().st_size for file in files}
    if (unread := sum(sizes[file] for file in others)) > max(sum(sizes[file] for file in data), _FEW_BYTES):
        largest = max(others, key=sizes.__getitem__)
        raise UserError(
            f"Most of {path} ({size(unread)}) is in files of another kind than {data[0].name}, such as {largest}. "
            "Name the data with a glob, or say what it is with `format`, or with `dtype` for bare token ids."
        )
    return _without_tools(data, sizes) if form.format == "auto" else data


def _without_tools(files: Sequence[Path], sizes: dict[Path, int]) -> Sequence[Path]:
    """Scripts and logs are data in a corpus of code, but not as a small part of a folder of prose."""
    rest = [file for file in files if suffixes(file)[0] not in _TOOLS]
    prose = all(suffixes(file)[0] in _PROSE for file in rest)
    return rest if prose and 2 * sum(map(sizes.__getitem__, rest)) > sum(map(sizes.__getitem__, files)) else files


def _is_foreign(file: Path, form: TextFormat, beside_tables: bool) -> bool:
    head = read_head(file)
    text = head.decode(encoding_of(head, form.encoding), "replace")
    # Rows under an unknown suffix stay, to be refused with the option that settles it.
    return bool(guess_by_signature(head) or is_binary(text) or (beside_tables and not guess_rows(text)))


def _as_saved(files: Sequence[Path]) -> Sequence[Path]:
    """A `datasets` folder is the files that its state lists. Saving over one leaves the earlier shards behind."""
    listed: dict[Path, set[Path]] = {}
    for folder in {file.parent for file in files if file.suffix == ".arrow"}:
        if (state := folder / _STATE).is_file():
            try:
                with reading(state):
                    listed[folder] = {
                        folder / item["filename"] for item in json.loads(state.read_bytes())["_data_files"]
                    }
            except (ValueError, LookupError, TypeError) as error:
                raise UserError(f"{state} does not list the files of a data set. Copy or save it again.") from error
            if missing := sorted(file for file in listed[folder] if not file.exists()):
                raise UserError(f"{missing[0]} is missing, and {state} lists it. Copy or save the folder again.")
    return [file for file in files if file.parent not in listed or file in listed[file.parent]] or files
