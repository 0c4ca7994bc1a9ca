"""Every private name of PyTorch's that Turnout uses. A release may drop any of them, and a test then says which.

Each is looked up at its first use, since some take a second to import and some exist only in CUDA builds.
"""

import pkgutil
from typing import Any

from torch import nn

NAMES = {
    "foreach_add_": "torch:_foreach_add_",
    "foreach_copy_": "torch:_foreach_copy_",
    "foreach_norm": "torch:_foreach_norm",
    "fused_adamw_": "torch:_fused_adamw_",
    "fused_sdp_choice": "torch:_fused_sdp_choice",
    "flash_forward": "torch:ops.aten._flash_attention_forward",
    "flash_backward": "torch:ops.aten._flash_attention_backward",
    "efficient_forward": "torch:ops.aten._efficient_attention_forward",
    "efficient_backward": "torch:ops.aten._efficient_attention_backward",
    "cudnn_forward": "torch:ops.aten._scaled_dot_product_cudnn_attention",
    "cudnn_backward": "torch:ops.aten._scaled_dot_product_cudnn_attention_backward",
    "cpu_flash_forward": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "cpu_flash_backward": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "scaled_mm": "torch:_scaled_mm",
    "int_mm": "torch:_int_mm",
    "unique": "torch:ops.aten._unique2.default",
    "grouped_mm": "torch:ops.aten._grouped_mm",
    "extension": "torch:_C.__file__",
    "tensor_version": "torch:Tensor._version.__get__",
    "current_raw_stream": "torch:_C._cuda_getCurrentRawStream",
    "flatten_mesh": "torch.distributed.device_mesh:DeviceMesh._flatten",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    return found


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its `forward`."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def local_tensor(sharded: Any) -> Any:
    """The very tensor that a DTensor holds, on which FSDP looks for hooks. `to_local` may give a view of it."""
    return sharded._local_tensor


class OperatorMode(__getattr__("TorchDispatchMode")):  # type: ignore[misc]
    """Sees each operator in `__torch_dispatch__`. PyTorch's own class would import the compiler at the first one."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
