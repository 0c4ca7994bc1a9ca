"""A trained model to start from, evaluate, sample or export: a run, or a Hugging Face model."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from turnout.base.hardware import World
from turnout.checkpoints.adaptation import Adaptation, Base
from turnout.checkpoints.blocks import STANDARD_BLOCK, BlockSettings, without_kernels
from turnout.checkpoints.finding import newest_of_run
from turnout.checkpoints.format import MANIFEST, Checkpoint, State, digest
from turnout.checkpoints.store import RECIPE, CheckpointStore
from turnout.contracts.block import STANDARD_LAYOUT
from turnout.contracts.shape import ModelShape
from turnout.contracts.tokenizer import Tokenizer
from turnout.contracts.weight import Weight
from turnout.data.agreement import choose_tokenizer


@dataclass(frozen=True)
class Pretrained:
    """A model whose shape is known, and whose weights are read when they are asked for."""

    shape: ModelShape
    tokenizer: Tokenizer | None
    fingerprint: str
    """Tells this model from others wherever it lies."""
    source: Base
    """From where just this model opens again."""
    check_parameters: Callable[[Collection[str]], None]
    """Raises `UserError` unless these are the names of its parameters."""
    load: Callable[[Sequence[Weight]], None]
    """Fills any shards of its parameters."""
    dtype: torch.dtype = torch.float32
    """What its weights are stored in."""
    carried: Mapping[str, bytes] = field(default_factory=dict)
    """Its files of settings that training has no use for, by name. Checkpoints keep them for the export."""
    block: BlockSettings = field(default_factory=lambda: STANDARD_BLOCK)
    """One that computes it."""
    block_is_exact: bool = False
    """Whether those are just the options that decide the logits, as an architecture gives them."""
    adaptation: Adaptation | None = None
    """If its parameters include those of an adapter, which `merged` folds away."""

    @property
    def base(self) -> Base | None:
        """Where a run that starts here, and has an adapter, finds its frozen weights again."""
        return self.adaptation.base if self.adaptation else self.source

    @staticmethod
    def of(saved: Checkpoint, fingerprint: str | None = None) -> "Pretrained":
        fingerprint = fingerprint or fingerprint_of(saved.path)
        state = saved.state
        block = STANDARD_BLOCK if state.block_layout == STANDARD_LAYOUT else without_kernels(state.recipe["block"])
        return Pretrained(
            state.shape,
            saved.tokenizer,
            fingerprint,
            Base(location=str(saved.path.resolve()), fingerprint=fingerprint, vocab_size=state.shape.vocab_size),
            saved.check_parameters,
            saved.load,
            carried=saved.carried,
            block=block,
            adaptation=state.adaptation,
        )


def fingerprint_of(checkpoint: Path) -> str:
    return digest(checkpoint / MANIFEST)[:16]


def is_run(path: Path) -> bool:
    """Whether a path is a run folder, or one of a run's checkpoints."""
    return (path / RECIPE).is_file() or CheckpointStore(path).checkpoints.is_dir() or (path / MANIFEST).is_file()


def open_run(path: Path, world: World | None = None) -> Checkpoint:
    """A run's newest whole checkpoint, or the one that the path names. The ranks of a `world` share the work."""
    saved, damaged = newest_of_run(path, world)
    for newer, reason in damaged.items():
        warnings.warn(f"{newer} is damaged ({reason}), so {saved.path.name} is used.", stacklevel=2)
    return saved


def was_imported(state: State | None) -> bool:
    """Whether a model, given its checkpoint's state if it is a run, has had training other than that run's."""
    return state is None or state.recipe["model"]["init_from"] is not None


def tokenizer_for(model: Pretrained, reference: str) -> Tokenizer | None:
    """The tokenizer to generate or export with: the one that the user names, or for `auto` the model's own."""
    tokenizer, rows = choose_tokenizer(model.tokenizer, reference), model.shape.vocab_size
    if tokenizer is not None and tokenizer is not model.tokenizer and tokenizer.vocab_size > rows:
        # Token files that name no tokenizer give a vocabulary that ends at their largest id.
        warnings.warn(
            f"The tokenizer '{tokenizer.name}' has {tokenizer.vocab_size:,} ids, and the model only {rows:,}.",
            stacklevel=2,
        )
    return tokenizer
