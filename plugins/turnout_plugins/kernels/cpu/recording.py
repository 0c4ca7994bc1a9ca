"""The CPU's counterpart of a CUDA graph: the kernel calls of one pass, to be made again without the code around them.

Generation streams every weight through the caches for each token, so that code runs cold, and takes about as long
as the arithmetic.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from turnout_plugins.kernels.cpu.library import TAPE

_ALLOCATORS = (torch.empty, torch.empty_like, Tensor.new_empty)
_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv)__")


def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A `Recorder` for a step that is made of Turnout's CPU kernels, and of PyTorch functions that give one tensor."""
    step()  # What is made on first use stays off the tape.
    recording = _Recording()
    token = TAPE.set(recording.calls)
    try:
        with recording:
            result = step()
    finally:
        TAPE.reset(token)

    def replay() -> Tensor:
        for call in recording.calls:
            call()
        return result

    return replay


class _Recording(TorchFunctionMode):
    """Puts PyTorch's share of the work on the tape, between the calls that `Library` puts there."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._kept: list[object] = []

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        call, before = partial(function, *args, **kwargs), len(self.calls)
        result = call()
        if len(self.calls) > before:
            # It was one of Turnout's ops, whose call is on the tape with the bare addresses of these tensors.
            self._kept.append((args, result))
        elif "out" in kwargs or _IN_PLACE.fullmatch(function.__name__):
            self.calls.append(call)
        elif function not in _ALLOCATORS:
            results = result if isinstance(result, tuple) else (result,)
            if any(isinstance(part, Tensor) and not _is_view(part, args[0]) for part in results):
                self.calls.append(lambda: result.copy_(call()))
        return result


def _is_view(result: Tensor, of: Any) -> bool:
    return isinstance(of, Tensor) and result.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()
