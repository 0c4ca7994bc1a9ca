"""Where each tensor of a Transformers model lies in the parameters of a model of standard blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

from turnout.checkpoints.huggingface.architectures import Architecture
from turnout.contracts.shape import ModelShape

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Link:
    """One of Transformers' tensors, as runs of rows of one of our parameters."""

    name: str
    parameter: str | None
    """None for a bias that our model does not have, which is therefore zero."""
    parameter_shape: tuple[int, ...]
    runs: tuple[range, ...]
    """Our rows, in the order in which the tensor has them."""
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(map(len, self.runs)), *self.parameter_shape[1:])
        return shape[::-1] if self.transposed else shape

    def overlaps(self, rows: range) -> Iterator[tuple[slice, slice]]:
        """For each stretch of these rows that the tensor has: its place among them, and its place in the tensor."""
        passed = 0
        for run in self.runs:
            start, stop = max(run.start, rows.start), min(run.stop, rows.stop)
            if start < stop:
                shift = passed - run.start
                yield slice(start - rows.start, stop - rows.start), slice(start + shift, stop + shift)
            passed += len(run)


def link_tensors(architecture: Architecture, shape: ModelShape) -> list[Link]:
    """Every tensor that the architecture stores for this shape, the token embedding first."""
    width, packed = shape.d_model, (shape.n_heads + 2 * shape.n_kv_heads) * shape.head_dim
    layer_modules = {
        "attention_norm": (width,),
        "attention.qkv": (packed, width),
        "attention.out": (width, width),
        "mlp_norm": (width,),
        **({"mlp.gate": (shape.d_mlp, width)} if shape.mlp == "swiglu" else {}),
        "mlp.up": (shape.d_mlp, width),
        "mlp.down": (width, shape.d_mlp),
    }

    def embedding(name: str, parameter: str, rows: int) -> Link:
        return Link(name, parameter, (rows, width), (range(rows),))

    trunk, names = architecture.trunk, architecture.modules
    links = [embedding(f"{trunk}.{names['tokens']}.weight", "tokens.weight", shape.vocab_size)]
    if shape.positions == "learned":
        links.append(embedding(f"{trunk}.{names['positions']}.weight", "positions.weight", shape.max_positions))
    for layer in range(shape.n_layers):
        prefixes = f"blocks.{layer}", f"{trunk}.{architecture.layers}.{layer}"
        for module, size in layer_modules.items():
            links += _module(architecture, shape, module, size, *(f"{prefix}." for prefix in prefixes))
    links += _module(architecture, shape, "norm", (width,), "", f"{trunk}.")
    if not shape.tie_embeddings:
        links.append(embedding(HEAD, "output.weight", shape.vocab_size))
    return links


def _module(
    architecture: Architecture, shape: ModelShape, module: str, size: tuple[int, ...], ours: str, theirs: str
) -> Iterator[Link]:
    """The weights and biases of a norm or a projection. `ours` and `theirs` are what its names start with."""
    name, is_norm = architecture.modules[module], len(size) == 1
    if isinstance(name, tuple):
        parts = dict(zip(name, _head_rows(shape, repeat=False), strict=True))
    elif module == "attention.qkv":
        parts = {name: sum(_head_rows(shape, repeat=True), ())}
    else:
        parts = {name: (range(size[0]),)}
    stores_bias = shape.norm == "layernorm" if is_norm else shape.bias or architecture.bias is True
    for part, runs in parts.items():
        yield Link(f"{theirs}{part}.weight", f"{ours}{module}.weight", size, runs, architecture.transposed)
        if stores_bias:
            yield Link(f"{theirs}{part}.bias", f"{ours}{module}.bias" if shape.bias else None, size[:1], runs)


def _head_rows(shape: ModelShape, *, repeat: bool) -> list[tuple[range, ...]]:
    """The rows of the queries, the keys and the values in a packed projection, as `unpack` reads it.

    With `repeat`, each key and value head comes once for each query head that shares it.
    """
    size, queries = shape.head_dim, shape.group * shape.head_dim
    groups = range(0, shape.n_kv_heads * (queries + 2 * size), queries + 2 * size)
    keys = [first + queries for first in groups for _ in range(shape.group if repeat else 1)]
    return [
        tuple(range(first, first + queries) for first in groups),
        tuple(range(first, first + size) for first in keys),
        tuple(range(first + size, first + 2 * size) for first in keys),
    ]
