"""Reading files with errors that a user can act on, and writing them so that a crash leaves no half of one."""

import os
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from turnout.base.errors import UserError
from turnout.base.locations import cache_folder
from turnout.base.remote import RemotePath
from turnout.base.requests import concurrently

DRAFT = ".draft-"
"""What the name of anything unfinished starts with."""

# `Path` drops one of the two slashes. fsspec chains schemes with `::`.
_URL = re.compile(r"([a-z][a-z0-9+._-]*::)*[a-z][a-z0-9+._-]*:/", re.IGNORECASE)


def is_url(value: str | Path) -> bool:
    """Whether a value starts with a scheme, as `s3://bucket` does, and `s3:/bucket` once `Path` has read it."""
    return _URL.match(str(value).lstrip()) is not None


def local_path(value: str | Path) -> Path:
    """The path that a user gave, with `~` expanded. A URL would silently name a local folder, so it is refused."""
    if is_url(value):
        raise UserError(f"{value} is a URL, and only a local path works here. Give a path on a local or mounted disk.")
    return Path(os.path.expanduser(value))  # noqa: PTH111  # `Path.expanduser` raises for a file named `~draft`.


def any_path(value: str | Path) -> Path:
    """The local path or the URL that a user gave."""
    if isinstance(value, RemotePath):
        return value
    if str(value).startswith("file://"):
        return Path(str(value).removeprefix("file://"))
    return RemotePath.parse(str(value)) if is_url(value) else local_path(value)


@contextmanager
def staged(folder: RemotePath, last: Collection[str]) -> Iterator[Path]:
    """A local folder to fill, whose files then go into an empty one in a bucket, with those that mark it whole last."""
    if folder.exists():
        raise UserError(f"{folder} exists and is not empty. Choose another; nothing is overwritten.")
    probe = folder / f"{DRAFT}probe"
    with writing(folder):  # A bucket that cannot be written to shows before the work is done.
        probe.touch()
        probe.unlink()
    with tempfile.TemporaryDirectory(dir=cache_folder("staging")) as name:
        yield (draft := Path(name, folder.name))
        files, written = sorted(draft.iterdir(), key=lambda file: file.name in last), []
        try:
            with writing(folder):
                for file in files:
                    (folder / file.name).upload(file, replace=False)
                    written.append(folder / file.name)
        except BaseException:
            with suppress(UserError):
                concurrently(RemotePath.unlink, written)
            raise


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror or error}. Mend that, or choose another.") from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read as the user's to mend."""
    try:
        yield
    except OSError as error:
        name = os.fsdecode(error.filename) if error.filename else path
        raise UserError(f"Cannot read {name}: {error.strerror or error}.") from error


def signature(path: Path) -> tuple[int, ...]:
    """What changes whenever a file is written, even by a tool that sets its modification time back."""
    with reading(path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the place of `path`. A reader or a crash sees the old file or the new.

    Each call has a draft of its own, so processes that write the same file need no lock.
    """
    if isinstance(path, RemotePath):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            path.upload(Path(folder, path.name), replace=True)
        return
    draft = path.with_name(f"{DRAFT}{os.urandom(4).hex()}-{path.name}")
    try:
        yield draft
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    """Give a finished file, or a folder of files that are already synced, its name, and make that last."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
