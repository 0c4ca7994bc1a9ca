"""A run whose folder is in a bucket.

Checkpoints go straight there: each rank uploads its own files under their final names, and the manifest comes last.
All else, such as the metrics, is written in a folder on rank 0's machine, and copied to the bucket as it changes.
"""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from turnout.base.errors import UserError
from turnout.base.locations import cache_folder
from turnout.base.remote import RemotePath
from turnout.base.requests import concurrently
from turnout.base.storage import DRAFT, signature
from turnout.checkpoints.format import MANIFEST, Manifest
from turnout.data.cache import hash_of
from turnout.launch.folder import RunFolder

COPY_SECONDS = 30.0
_COPIED_BYTES_A_SECOND = 2**18
"""An object cannot be appended to, so long metrics are copied less often."""


def run_folder(path: Path) -> RunFolder:
    return BucketRun(path) if isinstance(path, RemotePath) else RunFolder(path)


@dataclass(frozen=True)
class BucketRun(RunFolder):
    path: RemotePath
    _copied: dict[Path, object] = field(default_factory=dict, init=False)
    _copying: threading.Lock = field(default_factory=threading.Lock, init=False)

    @cached_property
    def desk(self) -> Path:
        own = Path(tempfile.mkdtemp(prefix=self._prefix, dir=cache_folder("staging")))
        weakref.finalize(self, shutil.rmtree, own, ignore_errors=True)
        (own / self.path.name).mkdir()
        return own / self.path.name

    @contextmanager
    def locked(self) -> Iterator[Callable[[], bool]]:
        with RunFolder(self.path).locked() as held:
            for abandoned in set(cache_folder("staging").glob(f"{self._prefix}*")) - {self.desk.parent}:
                shutil.rmtree(abandoned, ignore_errors=True)
            for file in (self.recipe, self.metrics):
                with suppress(FileNotFoundError):
                    file.write_bytes((self.path / file.name).read_bytes())
                    self._copied[file] = signature(file)
            done = threading.Event()
            copier = threading.Thread(target=self._keep_copying, args=(held, done), name="turnout-copier", daemon=True)
            copier.start()
            try:
                yield held
            finally:
                done.set()
                if held():
                    self._copy_changes()

    def begin(self, resolved: Mapping[str, object], step: int, damaged: Mapping[Path, str], new: bool) -> list[str]:
        notes = super().begin(resolved, step, damaged, new)
        self._copy_changes()
        return notes

    def draft(self, name: str) -> Path:
        return self.desk.parent / name

    def make_way(self, name: str) -> None:
        if not (self.path / "checkpoints" / name / MANIFEST).exists():
            (self.path / "checkpoints" / name).remove_tree()

    def seal(self, draft: Path, name: str, files: Sequence[Path]) -> None:
        """No upload replaces an object, so a launch that has lost the run cannot spoil its successor's checkpoint."""
        target = self.path / "checkpoints" / name
        concurrently(lambda file: (target / file.relative_to(draft)).upload(file, replace=False), files)
        for file in files:
            file.unlink()

    def commit(self, draft: Path, name: str, manifest: Manifest, may_write: Callable[[], bool]) -> None:
        self._copy_changes()
        self.require(may_write)
        (self.path / "checkpoints" / name / MANIFEST).create(manifest.model_dump_json(indent=1).encode())
        (self.path / ".saved").touch()

    def remove(self, checkpoint: Path) -> None:
        assert isinstance(checkpoint, RemotePath)
        (checkpoint / MANIFEST).unlink()
        checkpoint.remove_tree()

    def remove_drafts(self) -> None:
        """What has no manifest is an abandoned upload, or was left half pruned."""
        for folder in (self.path / "checkpoints").glob("step-*"):
            if not (folder / MANIFEST).exists():
                folder.remove_tree()
        with suppress(UserError, OSError):  # That takes a right of its own.
            (self.path / "checkpoints").abort_uploads()

    @property
    def _prefix(self) -> str:
        return f"{hash_of(str(self.path))}-"

    def _keep_copying(self, held: Callable[[], bool], done: threading.Event) -> None:
        size = 0
        while not done.wait(max(COPY_SECONDS, size / _COPIED_BYTES_A_SECOND)):
            with suppress(UserError, OSError):  # The next save reports what is wrong.
                size = self._copy_changes() if held() else 0

    def _copy_changes(self) -> int:
        """Returns how many bytes that took."""
        total = 0
        with self._copying:
            for file in sorted(self.desk.rglob("*")):
                finished = file.is_file() and not file.is_symlink() and not file.name.startswith(DRAFT)
                if finished and self._copied.get(file) != (version := signature(file)):
                    total += (self.path / file.relative_to(self.desk)).write_bytes(file.read_bytes())
                    self._copied[file] = version
        return total
