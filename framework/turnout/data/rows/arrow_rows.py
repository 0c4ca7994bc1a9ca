"""Parquet, and Arrow's stream and file formats, through pyarrow."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

from turnout.base.errors import UserError
from turnout.data.rows.batch import Choose, Rows, chosen_fields

_BATCH_ROWS = 256


def arrow_rows(path: Path, file: IO[bytes], choose: Choose, *, parquet: bool) -> Iterator[Rows]:
    try:
        pyarrow = import_module("pyarrow")
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow: pip install 'turnout[parquet]'.") from error
    done = 0
    try:
        for batch in (_parquet_batches if parquet else _ipc_batches)(path, file, choose):
            columns = {name: _cells(batch.column(name), pyarrow) for name in batch.schema.names}
            yield Rows(path, range(done + 1, done + 1 + len(batch)), columns, lines=False)
            done += len(batch)
    except (pyarrow.ArrowException, OSError, UnicodeError, MemoryError) as error:
        kind = "a Parquet" if parquet else "an Arrow"
        raise UserError(
            f"{path} is cut short or is not {kind} file ({str(error) or 'a size in it is too large'}). Copy it again."
        ) from error


def _parquet_batches(path: Path, file: IO[bytes], choose: Choose) -> Iterator[Any]:
    table = import_module("pyarrow.parquet").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    fields = _present(path, table.schema_arrow.names, choose)
    yield from table.iter_batches(batch_size=_BATCH_ROWS, columns=fields, use_threads=False)


def _ipc_batches(path: Path, file: IO[bytes], choose: Choose) -> Iterator[Any]:
    """Memory holds one of the writer's record batches at a time."""
    ipc = import_module("pyarrow.ipc")
    options = ipc.IpcReadOptions(use_threads=False)
    indexed = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = ipc.open_file(file, options=options) if indexed else ipc.open_stream(file, options=options)
    fields = _present(path, reader.schema.names, choose)
    for stored in map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader:
        batch = stored.select(fields)
        yield from (batch.slice(first, _BATCH_ROWS) for first in range(0, len(batch), _BATCH_ROWS))


def _present(path: Path, names: Sequence[str], choose: Choose) -> list[str]:
    return [field for field in chosen_fields(str(path), names, choose) if field in names]


def _cells(column: Any, pyarrow: Any) -> Sequence[Any]:
    types = pyarrow.types
    try:
        # Damaged offsets would crash the process. Text that is not UTF-8 is dealt with below.
        column.validate(full=True)
    except pyarrow.ArrowInvalid as error:
        if "UTF8" not in str(error):
            raise
    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    listed = types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type)
    if listed and types.is_integer(column.type.value_type) and not (values := column.flatten()).null_count:
        # A Python integer for each id would cost more than all the rest of the work.
        ids, ends = values.to_numpy(), column.value_lengths().fill_null(0).to_numpy().cumsum().tolist()
        return [ids[start:stop] for start, stop in pairwise([0, *ends])]
    try:
        return list(column.to_pylist())
    except UnicodeError:
        # Some writers put any bytes in a column of strings.
        return list(column.cast(pyarrow.large_binary()).to_pylist())
