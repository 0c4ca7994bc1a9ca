"""Recording a function's GPU work as a CUDA graph, and finding out beforehand whether that can be done and pays."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

_SHORT_QUEUE = 0.005
"""A GPU that is done this many seconds after the host's last launch has been waiting for the host."""


@dataclass(frozen=True)
class Rehearsal:
    """What one ordinary call showed."""

    wait: str | None
    """The file and line at which the host first waited for the GPU, which it cannot do in a graph."""
    pays: bool
    """Whether the host held the GPU back, and there is room for a graph to keep its memory to itself."""


class CudaGraphs:
    """The current GPU's. Tests put an imitation in its place."""

    def rehearse[Result](self, function: Callable[[], Result]) -> tuple[Result, Rehearsal]:
        torch.cuda.synchronize()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        queued = time.perf_counter()
        torch.cuda.synchronize()
        starved = time.perf_counter() - queued < _SHORT_QUEUE
        free, total = torch.cuda.mem_get_info()
        waits = (f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message))
        return result, Rehearsal(next(waits, None), starved and free > total / 2)

    def capture[Result](self, function: Callable[[], Result]) -> tuple[Result, Callable[[], None]]:
        """The function's result, whose tensors are not yet filled, and what fills them each time that it is called."""
        graph = torch.cuda.CUDAGraph()
        # A checkpoint may be on its way to storage in another thread.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = function()
        return result, graph.replay
