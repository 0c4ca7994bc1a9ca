"""A trained model to start from, evaluate, sample or export: a run, or a Hugging Face model."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from turnout.contracts.mesh import Weight
from turnout.data.tokenizer import Tokenizer
from turnout.errors import UserError
from turnout.model.shape import ModelShape
from turnout.runs.checkpoint import MANIFEST, Checkpoint, digest, list_checkpoints, newest_whole
from turnout.runs.folder import RunFolder


@dataclass(frozen=True)
class Pretrained:
    shape: ModelShape
    tokenizer: Tokenizer | None
    fingerprint: str
    """Tells this model from others wherever it lies."""
    check_parameters: Callable[[Collection[str]], None]
    """Raises `UserError` unless these are the names of its parameters."""
    load: Callable[[Sequence[Weight]], None]
    """Fills any boxes of its parameters."""

    @staticmethod
    def of(saved: Checkpoint, fingerprint: str | None = None) -> "Pretrained":
        fingerprint = fingerprint or digest(saved.path / MANIFEST)[:16]
        return Pretrained(saved.state.shape, saved.tokenizer, fingerprint, saved.check_parameters, saved.load)


def is_run(path: Path) -> bool:
    """Whether a path is a run folder, or one of a run's checkpoints."""
    return RunFolder(path).recipe.is_file() or RunFolder(path).checkpoints.is_dir() or (path / MANIFEST).is_file()


def open_run(path: Path) -> Checkpoint:
    """A run's newest whole checkpoint, or the checkpoint that the path names."""
    paths = [path] if (path / MANIFEST).is_file() else list_checkpoints(RunFolder(path).checkpoints)
    if not paths:
        raise UserError(f"{path} has no checkpoint. Give the run_dir of a run that has saved one.")
    saved, damaged = newest_whole(paths)
    for newer, reason in damaged.items():
        warnings.warn(f"{newer} is damaged ({reason}), so {saved.path.name} is used.", stacklevel=2)
    return saved


def open_pretrained(reference: str) -> Pretrained:
    """The model that `model.init_from` names."""
    if is_run(Path(reference)):
        return Pretrained.of(open_run(Path(reference)))
    from turnout.interop.importing import open_hugging_face

    return open_hugging_face(reference)
