"""Time the training step that a careful user writes without Turnout, in one mode, and print it as JSON.

    python benchmarks/baseline.py SHAPE [--compile] [--dtype bf16] [--device cpu] [--keep-memory] [--transformers]

The step is forward, loss, backward, clipping and fused AdamW, on fp32 weights, with autocast and PyTorch's fused
attention. SHAPE is a name, or `layers,heads,width,length,vocabulary,batch[,dropout[,kv_heads]]`. With `kv_heads`
the model is Llama-style: RMSNorm, SwiGLU, rotary positions, no biases and an untied output.
"""

import argparse
import json
import statistics
import time
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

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

    @property
    def llama(self):
        return self.kv_heads > 0

    @property
    def hidden(self):
        return -(-self.width // 24) * 64 if self.llama else 4 * self.width

    @classmethod
    def parse(cls, text):
        return SHAPES.get(text) or cls(*map(json.loads, text.split(",")))


SHAPES = {
    "tiny": Shape(4, 4, 128, 64, 256, 12),
    "small": Shape(6, 6, 384, 256, 256, 16),
    "small-dropout": Shape(6, 6, 384, 256, 256, 16, 0.1),
    "wide-vocab": Shape(4, 4, 256, 256, 50304, 8),
    "gpt2": Shape(12, 12, 768, 1024, 50304, 2),
    "gpu-124m": Shape(12, 12, 768, 1024, 50304, 64),
    "gpu-1b": Shape(24, 16, 2048, 2048, 50304, 4),
}


def make_norm(shape):
    return nn.RMSNorm(shape.width, eps=1e-5) if shape.llama else nn.LayerNorm(shape.width)


def turn(x, cos, sin):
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
        self.gate = nn.Linear(width, shape.hidden, bias) if shape.llama else None
        self.up, self.down = nn.Linear(width, shape.hidden, bias), nn.Linear(shape.hidden, width, bias)
        self.drop = nn.Dropout(shape.dropout)

    def forward(self, x, rotation):
        projected = self.qkv(self.first_norm(x)).view(*x.shape[:2], sum(self.heads), -1)
        query, key, value = (part.transpose(1, 2) for part in projected.split(self.heads, dim=2))
        if rotation is not None:
            query, key = turn(query, *rotation), turn(key, *rotation)
        grouped = self.heads[0] != self.heads[1]
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=grouped)
        x = x + self.drop(self.out(attended.transpose(1, 2).reshape(x.shape)))
        normed = self.second_norm(x)
        hidden = F.gelu(self.up(normed)) if self.gate is None else F.silu(self.gate(normed)) * self.up(normed)
        return x + self.drop(self.down(hidden))


class GPT(nn.Module):
    """(batch, length) inputs and labels to the mean loss."""

    def __init__(self, shape):
        super().__init__()

        def table(rows):
            return nn.Parameter(torch.empty(rows, shape.width).normal_(std=0.02))

        self.embedding = table(shape.vocabulary)
        self.output = table(shape.vocabulary) if shape.llama else None
        self.positions = None if shape.llama else table(shape.length)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm, self.drop = make_norm(shape), nn.Dropout(shape.dropout)
        head_dim = shape.width // shape.heads
        angles = torch.outer(torch.arange(shape.length), 10_000 ** (-torch.arange(0, head_dim, 2) / head_dim))
        self.register_buffer("rotation", torch.stack([angles.cos(), angles.sin()]) if shape.llama else None)

    def forward(self, inputs, labels):
        x = F.embedding(inputs, self.embedding)
        x = self.drop(x if self.positions is None else x + self.positions)
        for block in self.blocks:
            x = block(x, self.rotation)
        logits = F.linear(self.norm(x), self.embedding if self.output is None else self.output)
        return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1))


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
                **common, intermediate_size=shape.hidden, num_key_value_heads=shape.kv_heads
            )
        else:
            dropout = {"embd_pdrop": shape.dropout, "resid_pdrop": shape.dropout, "attn_pdrop": 0.0}
            config = transformers.GPT2Config(**common, **dropout, activation_function="gelu")
        self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")

    def forward(self, inputs, labels):
        return F.cross_entropy(self.model(inputs).logits.flatten(0, 1), labels.view(-1))


def time_steps(model, shape, device, dtype, seconds):
    """The median step, over at least three and `seconds`, after two seconds or more of warming up."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        began = time.perf_counter()
        tokens = torch.randint(shape.vocabulary, (2, shape.batch, shape.length), device=device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(*tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    warm_up, times = [step()], []
    while sum(warm_up) < 2:
        warm_up.append(step())
    while len(times) < 3 or sum(times) < seconds:
        times.append(step())
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Shape.parse, help=", ".join(SHAPES))
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], help="by default, the one that the hardware has")
    parser.add_argument("--compile", action="store_true", help="compile the whole model, with its loss")
    parser.add_argument("--keep-memory", action="store_true", help="use the allocator settings of `turnout train`")
    parser.add_argument("--transformers", action="store_true", help="use Transformers' model")
    parser.add_argument("--seconds", type=float, default=3.0)
    arguments = parser.parse_args()

    if arguments.keep_memory:
        turnout.tune_process()
    device = find_device(arguments.device)
    dtype = DTYPES[arguments.dtype] if arguments.dtype else device.fastest_dtype
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.manual_seed(0)
    with device.torch:
        model = (TransformersGPT if arguments.transformers else GPT)(arguments.shape).train()
    if arguments.compile:
        model.compile()
    seconds = time_steps(model, arguments.shape, device.torch, dtype, arguments.seconds)
    print(json.dumps({"step_seconds": seconds, "peak_memory": peak_memory(device)}))


if __name__ == "__main__":
    main()
