"""Third-party blocks, as an unpackaged plugin. Loading it leaves a mark, where a test asks for one."""

import os
from pathlib import Path

from torch import nn
from torch.nn import functional as F

import turnout
from turnout.api import BlockBuilder, Linear, Norm

if mark := os.environ.get("PLUGIN_MARK"):
    Path(mark).touch()


class Block(nn.Module):
    """Attention with one wide head, after a convolution over `taps` tokens."""

    def __init__(self, shape, attention, width, taps):
        super().__init__()
        self.attend, self.norm = attention, Norm(shape)
        self.mix = nn.Conv1d(shape.d_model, 3 * width, taps)
        self.out = Linear(width, shape.d_model, bias=False, std=shape.init_std)

    def forward(self, x, context):
        mixed = self.mix(F.pad(self.norm(x).mT, (self.mix.kernel_size[0] - 1, 0))).mT.contiguous()
        return x + self.out(self.attend(*mixed[:, :, None].chunk(3, -1), context).flatten(2)).to(x.dtype)


class OneHead(BlockBuilder):
    width: int = 8
    taps: int = 1

    def build(self, shape, layer, attention):
        return Block(shape, attention, self.width, self.taps)


@turnout.hookimpl
def turnout_block():
    yield turnout.Component("one_head", "One wide head", OneHead)
