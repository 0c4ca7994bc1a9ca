"""The `attention` option, which both built-in blocks have."""

from typing import Literal, Self

from turnout.api import AttentionBackend, BlockBuilder, Device, Precision, TorchAttention


class WithAttention(BlockBuilder):
    """A block whose attention back end the recipe chooses."""

    attention: Literal["auto", "torch", "xformers"] = "auto"
    """`torch` is PyTorch's fused kernels: cuDNN, flash or memory-efficient. `xformers` needs that package and a GPU."""

    def resolve(self, device: Device, precision: Precision) -> Self:
        if self.attention == "xformers":
            from turnout_plugins.blocks.xformers import require_xformers

            require_xformers(device)
        return self.model_copy(update={"attention": "torch"}) if self.attention == "auto" else self

    def attention_backend(self) -> AttentionBackend:
        if self.attention == "xformers":
            from turnout_plugins.blocks.xformers import XformersAttention

            return XformersAttention()
        return TorchAttention()
