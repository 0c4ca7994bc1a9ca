"""Time the training step that a careful user writes without Turnout, in one mode, and print it as JSON.

    python benchmarks/baseline.py SHAPE [--compile] [--dtype bf16] [--keep-memory] [--transformers]

The step is forward, loss, backward, clipping and fused AdamW, on fp32 weights, with autocast and PyTorch's fused
attention. SHAPE is a name, or `layers,heads,width,length,vocabulary,batch[,dropout[,kv_heads[,d_mlp]]]`.
With `kv_heads` the model is Llama-style: RMSNorm, SwiGLU, rotary positions and no biases. gpu/race.py times the same
model on a GPU.
"""

import argparse
import json
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import turnout
from turnout.api import DTYPES
from turnout.base.hardware import find_device, peak_memory


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    width: int
    length: int
    vocabulary: int
    batch: int
    dropout: float = 0.0
    kv_heads: int = 0
    d_mlp: int = 0

    @property
    def llama(self):
        return self.kv_heads > 0

    @property
    def hidden(self):
        return self.d_mlp or (-(-self.width // 24) * 64 if self.llama else 4 * self.width)

    @classmethod
    def parse(cls, text):
        return SHAPES.get(text) or cls(*map(json.loads, text.split(",")))


SHAPES = {
    "tiny": Shape(4, 4, 128, 64, 256, 12),
    "small": Shape(6, 6, 384, 256, 256, 16),
    "small-dropout": Shape(6, 6, 384, 256, 256, 16, 0.1),
    "wide-vocab": Shape(4, 4, 256, 256, 50304, 8),
    "gpt2": Shape(12, 12, 768, 1024, 50304, 2),
    "gpu-10m": Shape(6, 6, 384, 256, 256, 64),
    "gpu-124m": Shape(12, 12, 768, 1024, 50304, 64),
    "gpu-1b": Shape(24, 16, 2048, 2048, 50304, 4),
    "gpu-llama-1b": Shape(16, 32, 2048, 4096, 128256, 4, 0.0, 8, 8192),
    "gpu-llama-8b-slice": Shape(6, 32, 4096, 8192, 32000, 2, 0.0, 8, 14336),
}

GPU_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


def make_norm(shape):
    return nn.RMSNorm(shape.width, eps=1e-5) if shape.llama else nn.LayerNorm(shape.width)


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, width, bias = shape, shape.width, not shape.llama
        self.heads = [shape.heads, *[shape.kv_heads or shape.heads] * 2]
        self.first_norm, self.second_norm = make_norm(shape), make_norm(shape)
        self.qkv = nn.Linear(width, sum(self.heads) * (width // shape.heads), bias)
        self.out = nn.Linear(width, width, bias)
        # SwiGLU's gate shares a matmul with its other input.
        self.up = nn.Linear(width, shape.hidden * (2 if shape.llama else 1), bias)
        self.down = nn.Linear(shape.hidden, width, bias)

    def forward(self, x, rotation):
        query, key, value = self.qkv(self.first_norm(x)).unflatten(-1, (sum(self.heads), -1)).split(self.heads, dim=2)
        if rotation is not None:
            query, key = rotate(query, *rotation), rotate(key, *rotation)
        heads_first = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        with sdpa_kernel(GPU_ATTENTION, set_priority=True) if x.is_cuda else nullcontext():
            attended = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=self.shape.llama)
        x = x + F.dropout(self.out(attended.transpose(1, 2).flatten(2)), self.shape.dropout)
        hidden = self.up(self.second_norm(x))
        if self.shape.llama:
            gate, hidden = hidden.chunk(2, dim=-1)
        hidden = F.silu(gate) * hidden if self.shape.llama else F.gelu(hidden)
        return x + F.dropout(self.down(hidden), self.shape.dropout)


class Loss(nn.Module):
    """The last norm, the output projection and the loss, which compile together."""

    def __init__(self, shape):
        super().__init__()
        self.norm = make_norm(shape)

    def forward(self, x, embedding, labels):
        return F.cross_entropy(F.linear(self.norm(x), embedding).flatten(0, 1), labels.flatten())


class GPT(nn.Module):
    """(batch, length) inputs and labels to the mean loss."""

    def __init__(self, shape, residual=torch.float32):
        super().__init__()

        def embedding(rows):
            return nn.Parameter(torch.empty(rows, shape.width).normal_(std=0.02))

        self.dropout, self.residual = shape.dropout, residual
        self.embedding, self.positions = embedding(shape.vocabulary), None if shape.llama else embedding(shape.length)
        self.blocks, self.loss = nn.ModuleList(Block(shape) for _ in range(shape.layers)), Loss(shape)
        head_dim = shape.width // shape.heads
        angles = torch.outer(torch.arange(shape.length), 10_000 ** (-torch.arange(0, head_dim, 2) / head_dim))[:, None]
        self.register_buffer("rotation", torch.stack([angles.cos(), angles.sin()]) if shape.llama else None)

    def forward(self, inputs, labels):
        x = F.embedding(inputs, self.embedding)
        x = F.dropout(x if self.positions is None else x + self.positions, self.dropout).to(self.residual)
        for block in self.blocks:
            x = block(x, self.rotation)
        return self.loss(x, self.embedding, labels)


class TransformersGPT(nn.Module):
    """The same model as Hugging Face Transformers has it."""

    def __init__(self, shape):
        import transformers

        super().__init__()
        common = {
            "vocab_size": shape.vocabulary,
            "hidden_size": shape.width,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "max_position_embeddings": shape.length,
            "use_cache": False,
            "bos_token_id": None,
            "eos_token_id": None,
        }
        if shape.llama:
            config = transformers.LlamaConfig(
                **common, intermediate_size=shape.hidden, num_key_value_heads=shape.kv_heads, tie_word_embeddings=True
            )
        else:
            dropout = {"embd_pdrop": shape.dropout, "resid_pdrop": shape.dropout, "attn_pdrop": 0.0}
            config = transformers.GPT2Config(**common, **dropout, activation_function="gelu")
        self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")

    def forward(self, inputs, labels):
        return F.cross_entropy(self.model(inputs).logits.flatten(0, 1), labels.view(-1))


def stepper(model, shape, device, dtype):
    """A function that runs one step on new random tokens."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    def step():
        inputs, labels = (torch.randint(shape.vocabulary, (shape.batch, shape.length), device=device) for _ in range(2))
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(inputs, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def median_step(step, seconds):
    """Over at least three steps and `seconds`, after two steps of warming up."""
    times = []
    while len(times) < 5 or sum(times[2:]) < seconds:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Shape.parse, help=", ".join(SHAPES))
    parser.add_argument("--dtype", choices=["bf16", "fp32"], help="by default, the one that the hardware has")
    parser.add_argument("--compile", action="store_true", help="compile the whole model, with its loss")
    parser.add_argument("--keep-memory", action="store_true", help="use the allocator settings of `turnout train`")
    parser.add_argument("--transformers", action="store_true", help="use Transformers' model")
    parser.add_argument("--seconds", type=float, default=3.0)
    arguments = parser.parse_args()

    if arguments.keep_memory:
        turnout.tune_process()
    device = find_device("cpu")
    dtype = DTYPES[arguments.dtype] if arguments.dtype else device.fastest_dtype
    torch.manual_seed(0)
    model = (TransformersGPT if arguments.transformers else GPT)(arguments.shape).train()
    if arguments.compile:
        model.compile()
    seconds = median_step(stepper(model, arguments.shape, device.torch, dtype), arguments.seconds)
    print(json.dumps({"step_seconds": seconds, "peak_memory": peak_memory(device)}))


if __name__ == "__main__":
    main()
