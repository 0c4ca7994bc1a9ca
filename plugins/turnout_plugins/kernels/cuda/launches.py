"""How each operation is laid out on a GPU: its kernel, the sizes of its blocks and grid, and its arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from turnout.api import IGNORE, internals
from turnout_plugins.kernels import activation, adamw, cross_entropy, norm, rope
from turnout_plugins.kernels.adamw import Tensors
from turnout_plugins.kernels.cuda.grid import (
    WORD,
    Grid,
    Machine,
    access,
    aligned,
    as_rows,
    ceil,
    column_sums,
    strips,
    threads_for,
)
from turnout_plugins.kernels.cuda.program import Argument, address
from turnout_plugins.kernels.cuda.routing import RoutingLaunches
from turnout_plugins.kernels.norm import Four, Maybe
from turnout_plugins.kernels.op import implement
from turnout_plugins.kernels.rope import Heads

_Angles = tuple[Maybe, Maybe, float]
"""Positions, frequencies and magnitude."""


@dataclass(frozen=True)
class Launches:
    """A method takes the outputs to fill, and then its op's arguments."""

    machine: Callable[[torch.device], Machine]

    def register(self, device: torch.library.Library) -> None:
        implement(device, norm.add_norm, self.add_norm)
        implement(device, norm.add_norm_backward, self.add_norm_backward)
        implement(device, activation.activate, self.activate)
        implement(device, activation.activate_backward, self.activate_backward)
        implement(device, rope.rope, self.rope)
        implement(device, rope.split_heads, self.split_heads)
        implement(device, rope.join_heads, self.join_heads)
        implement(device, rope.split_normed_heads, self.split_heads)
        implement(device, rope.join_normed_heads, self.join_normed_heads)
        implement(device, cross_entropy.cross_entropy, self.cross_entropy)
        implement(device, adamw.adamw, self.adamw)
        RoutingLaunches(self.machine).register(device)

    # fmt: off
    def add_norm(
        self, out: Four, /, x: Maybe, branch: Maybe, keys: Maybe, positions: Maybe, site: Maybe, rate: float,
        gain: Maybe, shift: Maybe, eps: float, rms: bool, dtype: torch.dtype, center: bool,
    ) -> None:
        like = cast(Tensor, branch if x is None else x)
        rows, width = as_rows(like)
        constants = width, access(width, x, branch, out[1], gain, shift), rms
        grid = Grid(self.machine(like.device), rows, threads_for(width, each=24, most=1024))
        dropout = _dropout(keys, positions, site, rate)
        grid.run("norm.cu", "add_norm", constants, x, branch, *dropout, gain, shift, eps, *out)

    def add_norm_backward(
        self, out: Four, /, grad_stream: Maybe, grad_normed: Maybe, source: Maybe, stats: Maybe, keys: Maybe,
        positions: Maybe, site: Maybe, rate: float, gain: Maybe, shift: Maybe, rms: bool, x_dtype: torch.dtype | None,
        branch_dtype: torch.dtype | None,
    ) -> None:
        like, (grad_x, grad_branch, *totals) = cast(Tensor, grad_normed if grad_stream is None else grad_stream), out
        machine, (rows, width) = self.machine(like.device), as_rows(like)
        constants = width, access(width, grad_stream, grad_normed, source, grad_branch, gain), rms
        inputs = grad_stream, grad_normed, source, stats, *_dropout(keys, positions, site, rate), gain, rows
        # A thread holds two sums and three inputs for each of its elements, and may use 80 registers for 8.
        threads = threads_for(width, each=8, most=512)
        resident = min(16, 768 // threads)
        grid = Grid(machine, min(rows, resident * machine.multiprocessors), threads, resident)
        with column_sums(machine, like, grid.blocks, totals) as parts:
            grid.run("norm.cu", "add_norm_backward", constants, *inputs, grad_x, grad_branch, *parts)

    def activate_backward(
        self, _: None, /, grad: Tensor, up: Tensor, gate: Maybe, bias: Maybe, kind: int, hidden: Maybe,
        grad_up: Tensor, grad_gate: Maybe, grad_bias: Maybe,
    ) -> None:
        rows, width = as_rows(up)
        vector, at_once = access(width, grad, up, gate, bias), 1
        grid, groups = strips(self.machine(up.device), width // vector, rows, summing=bias is not None)
        with column_sums(grid.machine, up, groups, [grad_bias]) as parts:
            arguments = grad, up, gate, bias, rows, hidden, grad_up, grad_gate, *parts
            grid.run("activation.cu", "activate_backward", (width, vector, at_once, kind), *arguments)
    # fmt: on

    def activate(self, hidden: Tensor, /, up: Tensor, gate: Maybe, bias: Maybe, kind: int) -> None:
        rows, width = as_rows(up)
        vector, at_once = access(width, up, gate, bias), 4
        grid, _ = strips(self.machine(up.device), width // vector, ceil(rows, at_once), summing=False)
        grid.run("activation.cu", "activate", (width, vector, at_once, kind), up, gate, bias, rows, hidden)

    def rope(
        self, out: Tensor, /, x: Tensor, positions: Tensor, frequencies: Tensor, magnitude: float, inverse: bool
    ) -> None:
        packed = x if x.ndim == 5 else x[:, :, :, None]
        self._move_heads(packed, [x, None, None], [out, None, None], (positions, frequencies, magnitude), inverse)

    # fmt: off
    def split_heads(
        self, heads: Heads, /, qkv: Tensor, positions: Maybe, frequencies: Maybe, magnitude: float,
        query_gain: Maybe = None, key_gain: Maybe = None, eps: float = 0.0,
    ) -> None:
        angles, norms = (positions, frequencies, magnitude), (aligned(query_gain), aligned(key_gain), eps)
        self._move_heads(qkv, [qkv, None, None], heads, angles, False, norms)

    def join_heads(
        self, qkv: Tensor, /, query: Tensor, key: Tensor, value: Tensor, positions: Maybe, frequencies: Maybe,
        magnitude: float,
    ) -> None:
        self._move_heads(qkv, [query, key, value], [qkv, None, None], (positions, frequencies, magnitude), True)

    def join_normed_heads(
        self, out: tuple[Tensor, Tensor], /, query: Tensor, key: Tensor, value: Tensor, qkv: Tensor, positions: Maybe,
        frequencies: Maybe, magnitude: float, query_gain: Tensor, key_gain: Tensor, eps: float,
    ) -> None:
        (grad_qkv, shares), tokens = out, qkv.shape[:2].numel()
        angles, inputs = (positions, frequencies, magnitude), (query, key, value, qkv)
        gains = aligned(query_gain), aligned(key_gain)
        packs, constants = _head_sizes(qkv, angles, 2, 1, *inputs, *gains)
        grid, groups = strips(self.machine(qkv.device), packs, tokens, summing=True, resident=5)
        with column_sums(grid.machine, shares.flatten(), groups, [shares]) as parts:
            arguments = *inputs, *angles, tokens, *gains, eps, grad_qkv, *parts
            grid.run("heads.cu", "join_normed_heads", constants, *arguments)

    def _move_heads(
        self, qkv: Tensor, sources: Sequence[Maybe], targets: Sequence[Maybe], angles: _Angles, inverse: bool,
        norms: tuple[Maybe, Maybe, float] = (None, None, 0.0),
    ) -> None:
        tokens, parts = qkv.shape[:2].numel(), 1 if angles[0] is None and norms[0] is None else 2
        packs, constants = _head_sizes(qkv, angles, parts, at_once := 4 // parts, *sources, *norms[:2])
        grid, _ = strips(self.machine(qkv.device), packs, ceil(tokens, at_once), summing=False, resident=6)
        arguments = *sources, *angles, -1.0 if inverse else 1.0, tokens, *norms, *targets
        grid.run("heads.cu", "move_heads", constants, *arguments)
    # fmt: on

    def cross_entropy(
        self,
        out: Tensor,
        /,
        logits: Tensor,
        size: int,
        cap: float,
        labels: Maybe,
        first_id: int,
        lse: Maybe,
        grad: Maybe,
    ) -> None:
        rows, width = as_rows(logits)
        # The cap's arithmetic takes the registers of two packs.
        vector, kept = access(width, logits), 4 if cap else 6
        # With two blocks on a multiprocessor, one reads while the other writes.
        grid = Grid(self.machine(logits.device), rows, threads_for(width, each=kept * vector, most=512), resident=2)
        arguments = logits, size, labels, first_id, IGNORE, lse, grad, cap, out
        grid.run("cross_entropy.cu", "cross_entropy", (width, vector, kept, cap > 0), *arguments)

    def adamw(
        self,
        _: None,
        /,
        values: Tensors,
        grads: Tensors,
        first: Tensors,
        second: Tensors,
        steps: Tensors,
        rates: list[float],
        divisor: Tensor,
        skip: Tensor,
    ) -> None:
        lr, beta1, beta2, weight_decay, eps = rates
        chunk, blocks, entries = 2**13, 0, []
        for tensors in zip(values, grads, first, second, steps, strict=True):
            entries.append([*map(address, tensors), tensors[0].numel(), blocks])
            blocks += ceil(tensors[0].numel(), chunk)
        vector = math.gcd(WORD, *[start for entry in entries for start in entry[:4]]) // 4
        table = torch.tensor(entries, pin_memory=skip.is_cuda).to(skip.device, non_blocking=True)
        skipped = skip.float()
        internals.foreach_add_(steps, [1 - skipped] * len(steps))
        options = lr, 1 - beta1, 1 - beta2, 1 - lr * weight_decay, eps
        grid = Grid(self.machine(skip.device), blocks, threads=256)
        grid.run("adamw.cu", "adamw", (vector, chunk), table, len(entries), *options, divisor, skipped)


def _head_sizes(qkv: Tensor, angles: _Angles, parts: int, at_once: int, *read: Maybe) -> tuple[int, tuple[int, ...]]:
    """The threads that share a token, and the template arguments of `Features`."""
    (batch, length, kv_heads, slots, head_dim), (positions, frequencies, _) = qkv.shape, angles
    if positions is not None and (positions.shape != (batch, length) or head_dim % 2):
        raise ValueError("rope takes one position for each token, and heads of an even size")
    part, heads = head_dim // parts, kv_heads * slots
    pairs = part if frequencies is None else len(frequencies)
    if pairs > part:
        raise ValueError(f"rope cannot rotate {pairs} pairs of features in heads of {head_dim}")
    vector = access(math.gcd(part, pairs), *read)
    return heads * part // vector, (head_dim, vector, at_once, heads, slots, pairs)


def _dropout(keys: Maybe, positions: Maybe, site: Maybe, rate: float) -> tuple[Argument, ...]:
    return keys, positions, site, 1 if positions is None else positions.shape[1], int(rate * 2**32), 1 / (1 - rate)
