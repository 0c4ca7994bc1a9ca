"""Small models, batches and comparisons."""

import torch

from turnout.api import GPT, Batch, LocalModel, ModelShape, Precision
from turnout.hardware import find_device
from turnout.model.initial import distributions, initialize, parameters_on_meta, place_buffers
from turnout_plugins.blocks.standard import Standard
from turnout_plugins.losses.plain import TorchCrossEntropy

LLAMA = {"norm": "rmsnorm", "mlp": "swiglu", "positions": "rope", "bias": False, "tie_embeddings": False}
FLOAT64 = Precision(*[torch.float64] * 5)


def small_shape(**changes):
    sizes = {"n_layers": 2, "n_heads": 4, "d_model": 32, "seq_len": 16, "vocab_size": 67} | changes
    derived = {
        "n_kv_heads": sizes["n_heads"],
        "d_mlp": 4 * sizes["d_model"],
        "max_positions": sizes["seq_len"],
    }
    return ModelShape(**derived | sizes)


def local_model(shape, block=None, loss=None, precision=None, device="cpu", seed=0):
    """An initialized model in this process. Its `.model` is the `GPT`."""
    device, precision = find_device(device), precision or Precision()
    block = (block or Standard()).resolve(device, precision)
    loss = (loss or TorchCrossEntropy()).resolve(device, precision)
    with parameters_on_meta():
        model = GPT(shape, precision, block, block.attention_backend(), loss.build())
    place_buffers(model, device.torch)
    starts = distributions(model)
    local = LocalModel(model, device.torch)
    for weight in local.weights:
        initialize(weight, starts[weight.name], seed)
    local.refresh()
    return local


def random_batch(shape, samples=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    windows = torch.randint(shape.vocab_size, (samples, shape.seq_len + 1), generator=generator)
    return Batch.from_windows(windows, keys=torch.randint(2**32, (samples,), generator=generator))


def relative_error(actual, expected, floor=1e-6):
    """The relative L2 error, with a floor on the norm for tensors whose true value is zero."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=floor))
