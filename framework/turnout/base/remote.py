"""A URL as a `Path`, so that the code that reads a folder also reads a bucket.

A bucket has no renames, appends, locks or memory maps. The few places that need one ask `isinstance`.
"""

import errno
import io
import os
import re
import threading
import zlib
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PosixPath
from typing import Any, NamedTuple, Self

from turnout.base.errors import UserError
from turnout.base.redaction import USER, redact
from turnout.base.requests import back_end, changed, concurrently, request

_WEB = ("http", "https")
_PINNING = ("s3", "gs", "gcs")
"""The back ends whose open files refuse to read another version of their object."""
_VERSIONS = ("generation", "ETag", "etag", "blob_id", "Last-Modified", "mtime", "created")
_LEAST_READ, _MOST_READ_AHEAD = 2**15, 2**24
_as_given: dict[str, str] = {}
"""URLs with their passwords and queries, by the URL without them, which is all that a path shows."""


class Status(NamedTuple):
    """The fields of `os.stat_result` that say whether a file is the same."""

    st_size: int
    st_ino: int
    """A hash of the object's version."""
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0


class RemotePath(PosixPath):
    """A folder is there if an object lies under it."""

    _listing: tuple[str, Mapping[str, Status]] | None = None
    """A prefix, and the objects that it had. Paths that are derived from this one inherit it."""

    @classmethod
    def parse(cls, url: str) -> Self:
        scheme, _, rest = url.strip().partition(":")
        url = f"{scheme.lower()}://{rest.lstrip('/')}"
        if "::" in f"{scheme}:{rest[:1]}" or not rest.strip("/"):
            raise UserError(f"{url} is not a URL that can be read. Write it as s3://bucket/key.")
        if scheme.lower() not in _WEB and re.search(USER, url):
            raise UserError(f"{url} was given with credentials in it. Put them in the environment instead.")
        if str(path := cls(redact(url))) != url and redact(url) != url:
            _as_given[str(path)] = url
        return path

    def with_segments(self, *segments: Any) -> Self:
        path = type(self)(*segments)
        path._listing = self._listing
        return path

    def __str__(self) -> str:
        return re.sub(r"^([a-z][a-z0-9+._-]*):/+", r"\1://", super().__str__())

    def __fspath__(self) -> str:
        raise UserError(f"{self} is a URL, and only a local path works here. Give a path on a local or mounted disk.")

    def __rtruediv__(self, folder: Any) -> Self:
        return self

    def is_absolute(self) -> bool:
        return "://" in str(self)

    def resolve(self, strict: bool = False) -> Self:
        return self

    def absolute(self) -> Self:
        return self

    def listed(self) -> Self:
        """The same path, which with all under it answers from one listing that is made now."""
        prefix, found = f"{self}/", dict[str, Any]()
        if self._scheme not in _WEB:
            with suppress(FileNotFoundError):
                found = self._ask(lambda fs, url: fs.find(url, detail=True))
        files = {f"{self._scheme}://{name}": _status(info) for name, info in found.items() if info["type"] == "file"}
        path = type(self)(self)
        path._listing = (
            prefix,
            {url: status for url, status in files.items() if url.startswith(prefix) and url[-1] != "/"},
        )
        return path

    def walk_files(self) -> list[Self]:
        """All objects under it."""
        prefix = f"{self}/"
        path = self if self._knows(prefix) else self.listed()
        assert path._listing is not None
        return [path.with_segments(url) for url in path._listing[1] if url.startswith(prefix)]

    def iterdir(self) -> Generator[Self, None, None]:
        files = self.walk_files()
        return (files[0].with_segments(self, name) for name in sorted({file.parts[len(self.parts)] for file in files}))

    def glob(self, pattern: Any, **options: Any) -> Generator[Self, None, None]:
        """Without `**`."""
        wanted, depth = Path(pattern).parts, len(self.parts)
        found = {file.with_segments(*file.parts[: depth + len(wanted)]) for file in self.walk_files()}
        whole = (path for path in sorted(found) if len(path.parts) == depth + len(wanted))
        return (path for path in whole if all(map(fnmatchcase, path.parts[depth:], wanted)))

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        if self._listing is not None and self._knows(str(self)):
            status = self._listing[1].get(str(self))
        else:
            info = self._info()
            status = _status(info) if info.get("type") == "file" else None
        if status is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return status

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if self._knows(f"{self}/"):
            return not self.is_file() and bool(self.walk_files())
        return self._info().get("type") == "directory"

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self.is_file() or self.is_dir() if self._knows(f"{self}/") else bool(self._info())

    def is_symlink(self) -> bool:
        return False

    def mkdir(self, *_: Any, **__: Any) -> None:
        """There is nothing to make. A bucket is never created."""

    def open(self, mode: str = "r", buffering: int = -1, encoding: Any = None, *_: Any, **__: Any) -> Any:
        """For reading. A read fails if the object has changed since it was listed or opened."""
        if mode not in ("r", "rb"):
            raise io.UnsupportedOperation(f"{self} can only be read, or written whole")
        raw = _Reader(self.opened(), read_ahead=buffering != 0)
        return raw if mode == "rb" else io.TextIOWrapper(raw, encoding)

    def read_bytes(self) -> bytes:
        content: bytes = self._ask(lambda fs, url: fs.cat_file(url))
        return content

    def opened(self) -> "RemoteFile":
        return RemoteFile(self)

    def write_bytes(self, data: Any) -> int:
        self._ask(lambda fs, url: fs.pipe_file(url, bytes(data)))
        return len(data)

    def create(self, content: bytes) -> None:
        """Write an object with a conditional request. Raises `FileExistsError` if there is one with other content."""
        try:
            self._ask(lambda fs, url: fs.pipe_file(url, content, mode="create"))
        except FileExistsError:
            if self.read_bytes() != content:  # An earlier try may have succeeded, and its answer been lost.
                raise

    def upload(self, file: Path, *, replace: bool) -> None:
        """Unless it may `replace` one, this raises `FileExistsError` if another writer's object is there."""
        try:
            self._ask(lambda fs, url: fs.put_file(str(file), url, mode="overwrite" if replace else "create"))
        except FileExistsError:  # An earlier try may have succeeded, and its answer been lost.
            with self.open("rb") as theirs, file.open("rb") as ours:
                while (block := ours.read(_MOST_READ_AHEAD)) == theirs.read(_MOST_READ_AHEAD):
                    if not block:
                        return
            raise

    def touch(self, mode: int = 0, exist_ok: bool = True) -> None:
        self.write_bytes(b"")

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(FileNotFoundError):
            self._ask(lambda fs, url: fs.rm_file(url))

    def remove_tree(self) -> None:
        concurrently(type(self).unlink, self.listed().walk_files())

    def rename(self, target: Any) -> Self:
        """Of a folder, by copying. It is not atomic."""
        for file in self.listed().walk_files():
            copy = str(self.with_segments(target, *file.parts[len(self.parts) :]))
            file._ask(lambda fs, url, copy=copy: fs.cp_file(url, copy))  # type: ignore[misc]
        self.remove_tree()
        return self.with_segments(target)

    def abort_uploads(self) -> None:
        """Those of large objects under it that were never completed, whose parts S3 keeps and does not list."""
        if self._scheme == "s3":
            bucket, prefix = self.parts[1], "/".join([*self.parts[2:], ""])
            for upload in self._ask(lambda fs, _: fs.list_multipart_uploads(bucket)):
                if upload["Key"].startswith(prefix):
                    self._ask(lambda fs, _, of=upload: fs.abort_mpu(bucket, of["Key"], of["UploadId"]))  # type: ignore[misc]

    @property
    def _scheme(self) -> str:
        return self.parts[0].removesuffix(":")

    def _knows(self, url: str) -> bool:
        return self._listing is not None and url.startswith(self._listing[0])

    def _info(self) -> Mapping[str, Any]:
        """Empty if there is nothing."""
        with suppress(FileNotFoundError):
            return dict(self._ask(lambda fs, url: fs.info(url))) if len(self.parts) > 1 else {}
        return {}

    def _ask(self, call: Callable[[Any, str], Any]) -> Any:
        url = _as_given.get(str(self), str(self))
        # A signature covers the query as it is spelled.
        fs = back_end(self._scheme, **{"encoded": True} if self._scheme in _WEB and "?" in url else {})
        return request(str(self), lambda: call(fs, url))


class RemoteFile:
    """One version of an object, any range of which any thread may read."""

    def __init__(self, path: RemotePath) -> None:
        self.path, self.status, self._opening = path, path.stat(), threading.Lock()

    def read(self, start: int, stop: int) -> bytes:
        if start >= (stop := min(stop, self.status.st_size)):
            return b""

        def fetch(*_: object) -> bytes:
            with self._opening:
                file = self._file
            content: bytes = file.cache.fetcher(start, stop)
            if len(content) != stop - start:
                self._check(type(self.path)(self.path).stat())
                raise EOFError("the transfer was cut short")
            return content

        try:
            content: bytes = self.path._ask(fetch)
        except FileNotFoundError:
            raise changed(str(self.path)) from None
        if self.path._scheme not in _PINNING:
            self._check(type(self.path)(self.path).stat())
        return content

    def read_into(self, start: int, buffer: Any) -> int:
        """As a file's `readinto`. A failed transfer repeats only its own part of a large read."""
        view, done = memoryview(buffer), 0
        while content := self.read(start + done, start + min(len(view), done + _MOST_READ_AHEAD)):
            view[done : (done := done + len(content))] = content
        return done

    @cached_property
    def _file(self) -> Any:
        file = self.path._ask(lambda fs, url: fs.open(url, "rb", cache_type="none"))
        if not hasattr(file, "cache"):
            raise UserError(f"The server of {self.path} does not send parts of a file. Download it.")
        if self.path._scheme in _PINNING:
            self._check(_status(file.details))
        return file

    def _check(self, status: Status) -> None:
        if status != self.status:
            raise changed(str(self.path))


class _Reader(io.BufferedIOBase):
    """It reads further ahead the longer it is read in order."""

    def __init__(self, file: RemoteFile, *, read_ahead: bool) -> None:
        self._file, self._least, self._at = file, _LEAST_READ * read_ahead, 0
        self._held, self._held_from = b"", 0

    def read(self, size: int | None = -1) -> bytes:
        start, end = self._at, self._file.status.st_size
        self._at = stop = max(start, end if size is None or size < 0 else min(end, start + size))
        held_to = self._held_from + len(self._held)
        if not self._held_from <= start <= held_to:
            self._held, self._held_from = self._file.read(start, max(stop, start + self._least)), start
        elif stop > held_to:
            ahead = min(max(self._least, 2 * len(self._held)), _MOST_READ_AHEAD) if self._least else 0
            more = self._file.read(held_to, max(stop, held_to + ahead))
            self._held, self._held_from = self._held[start - self._held_from :] + more, start
        return self._held[start - self._held_from : stop - self._held_from]

    read1 = read

    def peek(self, size: int = 0) -> bytes:
        """Lines are then read from this, and not a byte at a time."""
        content = self.read(max(size, 512))
        self._at -= len(content)
        return content

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.status.st_size)[whence]
        return self._at

    def readable(self) -> bool:
        return True

    seekable = readable


def _status(info: Mapping[str, Any]) -> Status:
    version = next((str(info[key]).strip('"') for key in _VERSIONS if info.get(key)), "")
    return Status(info["size"] or 0, zlib.crc32(version.encode()))
