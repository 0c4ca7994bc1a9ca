"""The folder that an export fills: new or empty, held by one export at a time, and loadable only once it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from turnout.base.errors import RunError, UserError
from turnout.base.hub import CONFIG
from turnout.base.locks import exclusive
from turnout.base.remote import RemotePath
from turnout.base.storage import publish, staged, sync

ADAPTER_CONFIG = "adapter_config.json"
_UNFINISHED = ".unfinished-export-"


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A hidden folder whose files move into `folder` at the end. The config goes last: without it nothing loads."""
    if isinstance(folder, RemotePath):
        with staged(folder, (CONFIG, ADAPTER_CONFIG)) as draft:
            draft.mkdir()
            yield draft
        return
    with ExitStack() as undo:
        try:
            draft = _claim(folder, undo)
        except TimeoutError:
            raise UserError(f"Another export is writing to {folder}. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
        try:
            yield draft
            files = sorted(draft.iterdir(), key=lambda path: path.name in (CONFIG, ADAPTER_CONFIG))
            for path in files:  # This is the slow part, so it is over before the first file appears.
                sync(path)
            for path in files:
                publish(path, folder / path.name)
        except OSError as error:
            raise RunError(f"Could not write {folder}: {error.strerror or error}. The run is unchanged.") from error


def _claim(folder: Path, undo: ExitStack) -> Path:
    """Lock the folder, clear away what a killed export left in it, and make the draft."""
    lock, draft = folder / f"{_UNFINISHED}lock", folder / f"{_UNFINISHED}files"
    _check_empty(folder)
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        undo.callback(_remove_if_empty, folder)
    undo.enter_context(exclusive(lock, 0))
    undo.callback(lock.unlink, missing_ok=True)
    _check_empty(folder)  # Another export may have finished in the meantime.
    for abandoned in set(folder.glob(f"{_UNFINISHED}*")) - set(folder.glob(f"{lock.name}*")):
        shutil.rmtree(abandoned)
    draft.mkdir()
    undo.callback(shutil.rmtree, draft, ignore_errors=True)
    return draft


def _check_empty(folder: Path) -> None:
    if folder.exists() and not (
        folder.is_dir() and all(path.name.startswith(_UNFINISHED) for path in folder.iterdir())
    ):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another; export overwrites nothing.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
