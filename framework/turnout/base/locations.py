"""Where Turnout finds the files that it ships, and where it keeps what it can make again."""

import os
import stat
import tempfile
from pathlib import Path

from turnout.base.errors import UserError


def shipped(name: str) -> Path:
    """The `csrc` or `recipes` folder: inside an installed wheel, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "_shipped" / name
    return installed if installed.is_dir() else package.parents[1] / name


def cache_folder(name: str) -> Path:
    """A writable folder under `$TURNOUT_CACHE`, by default `~/.cache/turnout`.

    With a read-only home, it is under a private folder in the temporary directory.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "turnout"
    folder = Path(os.environ.get("TURNOUT_CACHE") or root).absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = _private_temporary_folder() / name
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _private_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"turnout-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    # Compiled kernels are loaded from here, so nobody else may be able to put one in.
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UserError(f"{folder} is not private. Set TURNOUT_CACHE to a folder that you can write.")
    return folder
