"""Files in gzip, zstd, bzip2 and xz."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from turnout.base.errors import UserError

_OPENERS: dict[str, Callable[[IO[bytes]], Any] | None] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE: tuple[type[Exception], ...] = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)

if sys.version_info >= (3, 14):
    from compression import zstd

    # Files written with `zstd --long=31` need a window of 2 GiB, which is refused unless it is asked for.
    _ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
    _OPENERS |= dict.fromkeys((".zst", ".zstd"), lambda file: zstd.open(file, options=_ZSTD_OPTIONS))
    _DAMAGE += (zstd.ZstdError,)
else:
    _OPENERS |= dict.fromkeys((".zst", ".zstd"))


def suffixes(path: Path) -> tuple[str, str]:
    """The suffix that gives a file's format, and the one that gives its compression, if any. Both are in lower case."""
    last = path.suffix.lower()
    return (Path(path.stem).suffix.lower(), last) if last in _OPENERS else (last, "")


@contextmanager
def decompressed(path: Path, file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The content of `file`, which was opened from `path`, decompressed as it is read if the suffix says so."""
    if not (compression := suffixes(path)[1]):
        yield file
        return
    if (opener := _OPENERS[compression]) is None:
        raise UserError(f"Reading {path} needs Python 3.14 or later. Use that, or decompress the file with `zstd -d`.")
    try:
        with opener(file) as content:
            yield content
    except _DAMAGE as error:
        raise UserError(f"{path} is cut short or is not a {compression} file ({error}). Copy it again.") from error
