"""Callbacks for tests. Ranks find them by this file, as they would a user's."""

import os
import signal
from typing import Literal

import torch
from safetensors.torch import save_file

from turnout.api import Callback

MARK = "WATCHER_ARMED"
"""The variable that lets `Diary` do its harm. It is no option, since a resumed run must have the same ones."""


class Diary(Callback):
    """Keeps each call in its state, logs their count, and may end its process in one of them."""

    harm: Literal["raise", "kill"] | None = None
    at: str = ""

    def _hear(self, run, call):
        run.state.setdefault("calls", []).append(f"{call} {run.step}")
        if self.at == f"{call} {run.step}" and MARK in os.environ:
            if self.harm == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError

    def before_step(self, run):
        self._hear(run, "before")

    def on_step(self, run):
        self._hear(run, "step")
        run.log({"calls": len(run.state["calls"])})

    def on_evaluation(self, run):
        self._hear(run, "evaluation")
        run.log({"gap": run.metrics["val_loss"] - run.metrics["loss"]})

    def on_save(self, run, checkpoint):
        assert (checkpoint / "manifest.json").exists() and checkpoint.name == f"step-{run.step:06d}"
        self._hear(run, "save")


class Vandal(Callback):
    """Writes all that it can read at step 3 to a file, and then overwrites it. It asks for a save and a stop too."""

    reads_gradients = reads_updates = True

    def wants(self, step, steps):
        return step in (3, 5)

    def on_step(self, run):
        if run.step == 5:
            return run.stop("enough")
        kinds = {"weights": run.weights, "gradients": run.gradients, "updates": run.updates}
        seen = {f"{kind}/{name}": tensor for kind, tensors in kinds.items() for name, tensor in tensors.items()}
        seen |= {f"norms/{kind}": torch.tensor([*tensors.norms().values()]) for kind, tensors in kinds.items()}
        seen["logits"] = run.model.logits([5, 6, 7])
        run.folder.mkdir()
        save_file(seen, run.folder / "seen.safetensors")
        for tensor in (*seen.values(), *run.model.module.parameters()):
            tensor.zero_()
        return run.save()
