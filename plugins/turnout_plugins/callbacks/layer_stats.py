"""Norms of each layer, which show where a run is unstable or has stopped learning."""

import math
from collections import defaultdict
from typing import Literal

from pydantic import NonNegativeInt

from turnout.api import PeriodicCallback, Run


class LayerStats(PeriodicCallback):
    """Logs `weight_norm/NAME`, `gradient_norm/NAME` and `update_norm/NAME`. Gradients are those before clipping."""

    reads_gradients = reads_updates = True

    every: NonNegativeInt = 100
    """Steps between calls, or 0 for none. There is always one after the last step."""
    by: Literal["layer", "parameter"] = "layer"
    """`layer` gives one norm for each block, such as `blocks.0`, for each embedding and for the last norm."""

    def on_step(self, run: Run) -> None:
        for kind, tensors in (("weight", run.weights), ("gradient", run.gradients), ("update", run.updates)):
            groups = defaultdict(list)
            for name, norm in tensors.norms().items():
                groups[self._group(name)].append(norm)
            run.log({f"{kind}_norm/{group}": math.hypot(*norms) for group, norms in groups.items()})

    def _group(self, name: str) -> str:
        return name if self.by == "parameter" else ".".join(name.split(".")[: 2 if name.startswith("blocks.") else 1])
