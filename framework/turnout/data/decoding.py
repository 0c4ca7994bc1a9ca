"""Open a file that may be compressed, as bytes or as text, and say where text does not decode."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from turnout.base.errors import UserError
from turnout.base.storage import reading
from turnout.data.compressed import decompressed

_HEAD_BYTES = 4096
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@contextmanager
def open_stored(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The file as it is stored, and its content. Everything that reads text or rows opens its file here."""
    with reading(path), path.open("rb") as file, decompressed(path, file) as content:
        yield file, content


def read_head(path: Path) -> bytes:
    with open_stored(path) as (_, content):
        return content.read(_HEAD_BYTES)


def encoding_of(head: bytes, named: str) -> str:
    """A byte-order mark settles the encoding, and is no part of the text."""
    return next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), named)


@contextmanager
def decoded(path: Path, content: IO[bytes], encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    """The text of a file's content. Every kind of line end becomes `\\n`, unless `newline` is as for `open`."""
    text = io.TextIOWrapper(content, encoding, newline=newline)
    try:
        yield text
    except UnicodeError as error:
        raise undecodable(f"{path}:{_undecodable_line(path, encoding)}", encoding) from error
    finally:
        text.detach()


def undecodable(place: str, encoding: str) -> UserError:
    return UserError(
        f"{place}: this is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its encoding (such as "
        "cp1252 or utf-16-le) with --encoding, or with `encoding` beside its path in a recipe. If it holds bare "
        "token ids, give their `dtype` in the same way."
    )


def _undecodable_line(path: Path, encoding: str) -> int:
    """Reading again to count lines keeps that cost away from the files that are sound."""
    line = 1
    with open_stored(path) as (_, content), suppress(UnicodeError):
        # Bytes that do not decode become lone surrogates.
        for text in iter(partial(io.TextIOWrapper(content, encoding, "surrogateescape").read, 2**16), ""):
            if bad := re.search("[\udc80-\udcff]", text):
                return line + text.count("\n", 0, bad.start())
            line += text.count("\n")
    return line
