"""The kernels that every other is checked against."""

from turnout.api import Kernels


class Reference(Kernels):
    """Plain PyTorch. Nothing is built."""
