"""A callback watches a run from between its steps.

It is code for one process on any mesh: only rank 0 calls it, and the other ranks serve what it asks for. All that it
gets is a copy, so it cannot change the curve.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, SupportsFloat

from pydantic import NonNegativeInt
from torch import Tensor, nn

from turnout.contracts.options import Options
from turnout.contracts.shape import ModelShape
from turnout.contracts.tokenizer import Tokenizer

Report = Callable[[int], None]
"""Hears how many items are done so far."""
Pair = tuple[Sequence[int], Sequence[int]]
"""The ids of a context and of its continuation."""


class Score(NamedTuple):
    """How likely a continuation is."""

    log_probability: float
    """The sum over its tokens, in nats."""
    greedy: bool
    """Whether each of its tokens is the likeliest one."""


class TextModel(Protocol):
    """A whole model on one device, as `turnout.load_model` gives it."""

    window: int
    """The most tokens that it sees at once."""

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises `UserError` if the model has none."""

    @property
    def module(self) -> nn.Module:
        """Maps (batch, length) ids to (batch, length, vocab_size) logits. Its parameters have the weights' names."""

    def generate(self, prompt: str = "", **options: Any) -> str:
        """The text that follows. Options: `max_tokens`, `temperature`, `top_k`, `top_p`, `seed`, `ignore_eos`."""

    def logits(self, ids: Sequence[int]) -> Tensor:
        """(len(ids), vocab_size) in fp32: each row scores the token after that one."""

    def score(self, pairs: Sequence[Pair], report: Report = ...) -> list[Score]:
        """The `Score` of each (context, continuation) pair of ids. What they share is computed once."""

    def sample_all(
        self,
        prompts: Sequence[Sequence[int]],
        ended: Callable[[list[int]], bool] = ...,
        report: Report = ...,
        **options: Any,
    ) -> list[list[int]]:
        """The ids that follow each prompt, made in batches, through an end token or until `ended` says so."""


class Tensors(Mapping[str, Tensor]):
    """A whole fp32 tensor for each parameter's name. Each look-up gathers a new copy from the ranks."""

    @abstractmethod
    def norms(self) -> dict[str, float]:
        """Each tensor's L2 norm, which is computed where its shards lie."""


@dataclass(frozen=True)
class RunOutline:
    """What is known of a run before it starts."""

    steps: int
    """`train.steps`."""
    shape: ModelShape
    """The model's sizes."""
    tokenizer: Tokenizer | None
    """None for token files that name none."""
    validation_metrics: tuple[str, ...]
    """The metrics that an evaluation gives, such as `val_loss`. Empty without validation data."""


class Run(ABC):
    """The run, as one call of one callback sees it. It serves until that call returns."""

    step: int
    """The step that the call is about. In `on_start` it is the step that the launch resumes from, or 0."""
    outline: RunOutline
    """The run's length, shape and tokenizer."""
    folder: Path
    """A folder in the run's, named like the callback, for its files. The callback makes it if it needs it."""
    state: dict[str, Any]
    """The callback's own JSON values. Checkpoints keep them."""

    @property
    @abstractmethod
    def metrics(self) -> Mapping[str, Any]:
        """The line of the latest step, with the figures logged so far. A value that is not finite is None."""

    @property
    @abstractmethod
    def weights(self) -> Tensors:
        """The weights as they are now."""

    @property
    @abstractmethod
    def gradients(self) -> Tensors:
        """The step's gradients, unscaled and before clipping. For `on_step`, with `reads_gradients`."""

    @property
    @abstractmethod
    def updates(self) -> Tensors:
        """What the step added to each weight that is not frozen. For `on_step`, with `reads_updates`."""

    @property
    @abstractmethod
    def model(self) -> TextModel:
        """A copy of the whole model on rank 0's device, for scoring and generation. It is freed after the call."""

    @abstractmethod
    def log(self, figures: Mapping[str, SupportsFloat | None]) -> None:
        """Add numbers to the step's line, which `metrics.jsonl` and the loggers get."""

    @abstractmethod
    def save(self) -> None:
        """Ask for a checkpoint of this step."""

    @abstractmethod
    def stop(self, reason: str, *, for_good: bool = False) -> None:
        """Save and stop after this step. The next launch goes on, unless the stop is `for_good` and the callback's
        options are still the same."""

    @abstractmethod
    def note(self, text: str) -> None:
        """Show the user some text."""

    @abstractmethod
    def keep_alive(self) -> None:
        """Call this now and then during long work, so that `train.timeout_seconds` does not take it for a stall."""


class Callback(Options):
    """The contract of the `callback` kind. Override the methods that you need.

    Values that must outlive a resume go in `run.state`, and live objects in attributes whose names start with `_`.
    """

    reads_gradients: ClassVar[bool] = False
    """Whether `on_step` reads `run.gradients`. On the steps that it wants, each rank then copies its shards."""
    reads_updates: ClassVar[bool] = False
    """The same for `run.updates`."""

    def check(self, outline: RunOutline) -> None:
        """Raise `UserError` if this callback cannot work in such a run, before anything is written."""

    def wants(self, step: int, steps: int) -> bool:
        """Whether to call `before_step` and `on_step` for this step. Every rank asks, so read only the options."""
        return True

    def on_start(self, run: Run) -> None:
        """Called before the first step of each launch."""

    def before_step(self, run: Run) -> None:
        """Called before a step that it wants."""

    def on_step(self, run: Run) -> None:
        """Called after a step that it wants. A GPU waits only if this asks for metrics, tensors or the model."""

    def on_evaluation(self, run: Run) -> None:
        """Called when `run.metrics` has gained `val_loss`."""

    def on_save(self, run: Run, checkpoint: Path) -> None:
        """Called when a checkpoint is on disk, and again when a launch resumes from it."""

    def on_end(self, run: Run) -> None:
        """Called when a launch has finished or was asked to stop, after its last save."""

    def close(self) -> None:
        """Release what it holds. This is called however the launch ends."""


class PeriodicCallback(Callback):
    """A callback that wants every so many steps, and the run's last."""

    every: NonNegativeInt = 500
    """Steps between calls, or 0 for none. There is always one after the last step."""

    def wants(self, step: int, steps: int) -> bool:
        return step == steps or (self.every > 0 and step % self.every == 0)
