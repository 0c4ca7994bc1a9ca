"""Small tensors between the host and a GPU, without making the host wait for the work that it has queued."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_originals: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
"""What each copy on a device was made from, for as long as that copy or a view of it lives."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of a host tensor that `on_host` can read back for free. Neither may be written to afterwards."""
    if tensor.device == device:
        return tensor
    # `on_host` needs the original laid out in its storage as the copy is.
    original = tensor.contiguous() if tensor.storage_offset() == 0 else tensor.clone().contiguous()
    if device.type == "cuda":
        original = original.pin_memory()
    copy = original.to(device, non_blocking=True)
    _originals[copy.untyped_storage()] = original
    return copy


def on_host(tensor: Tensor) -> Tensor:
    """A tensor's values on the host. It waits for the device unless the tensor is a view of what `to_device` gave."""
    original = _originals.get(tensor.untyped_storage())
    if original is None:
        return tensor.cpu()
    return original.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
