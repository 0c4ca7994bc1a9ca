"""Small models, batches and comparisons."""

import torch

from turnout.api import Precision
from turnout.testing.fixtures import LLAMA, local_model, random_batch, relative_error, small_shape

__all__ = ["FLOAT64", "LLAMA", "local_model", "random_batch", "relative_error", "small_shape"]

FLOAT64 = Precision(*[torch.float64] * 5)
