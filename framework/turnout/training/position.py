"""Which step a rank's weights hold, as any thread can tell at any moment.

Only the optimizer's update writes to them. So a step that fails or stalls before its update leaves the step before
it whole, and that can still be saved.
"""

from collections import deque

import torch

_MARKS = 8
"""More than a GPU can have queued: two for each step."""


class Position:
    def __init__(self, step: int, device: torch.device) -> None:
        self._device = device
        self._marks: deque[tuple[int | None, torch.cuda.Event | None]] = deque([(step, None)], _MARKS)

    def begin_update(self) -> None:
        self.mark(None)

    def mark(self, step: int | None) -> None:
        """Once the device has done the work that is queued now, the weights are those of `step`."""
        event = torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None
        self._marks.append((step, event))

    @property
    def torn(self) -> bool:
        """Whether an update has begun whose step has not ended."""
        return self._marks[-1][0] is None

    @property
    def queued(self) -> bool:
        """Whether the device has yet to end a step that it was given."""
        return (event := self._marks[-1][1]) is not None and not event.query()

    @property
    def step(self) -> int | None:
        """None during an update, and for good after one that failed."""
        return next((step for step, event in reversed(self._marks.copy()) if event is None or event.query()), None)
