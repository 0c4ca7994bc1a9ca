"""The CPU's kernels."""

from turnout.api import Device, Precision
from turnout_plugins.kernels.selection import Offer, Unavailable


def load(device: Device, precision: Precision) -> Offer:
    raise Unavailable("the CPU has no kernels yet")
