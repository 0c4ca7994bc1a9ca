"""How each operation is laid out on a GPU: its kernel, the sizes of its blocks and grid, and its arguments."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from turnout.api import IGNORE, rotary_angles
from turnout_plugins.kernels import activation, adamw, block_norm, cross_entropy, heads, norm, rope
from turnout_plugins.kernels.cuda.program import Argument, Program, address, kinds_of
from turnout_plugins.kernels.op import Function, Op

Maybe = Tensor | None

_WARP = 32
_WORD = 16
"""Bytes in the widest access."""
_STRIP_THREADS = 128


class Machine(Protocol):
    """What runs kernels: a GPU, or in tests an imitation of one."""

    multiprocessors: int

    def run(self, program: Program, blocks: int, arguments: Sequence[Argument]) -> None: ...


@dataclass(frozen=True)
class Grid:
    """The sizes of a launch."""

    machine: Machine
    blocks: int
    threads: int
    resident: int = 1

    def run(self, file: str, function: str, constants: tuple[int, ...], *arguments: Argument) -> None:
        if self.blocks:
            program = Program(file, function, self.threads, self.resident, constants, kinds_of(arguments))
            self.machine.run(program, self.blocks, arguments)


@dataclass(frozen=True)
class Launches:
    """The kernel of each op. It takes the op's arguments and then its outputs, as `Op.kernel` describes."""

    machine: Callable[[torch.device], Machine]

    def by_op(self) -> dict[Op, Function]:
        return {
            norm.add_norm: lambda *arguments: self.add_norm(*arguments, None),
            block_norm.add_norm_centered: self.add_norm,
            norm.add_norm_backward: self.add_norm_backward,
            activation.activate: self.activate,
            activation.activate_backward: self.activate_backward,
            rope.rope: self.rope,
            heads.split_heads: self.split_heads,
            heads.join_heads: self.join_heads,
            cross_entropy.logsumexp: self.logsumexp,
            cross_entropy.cross_entropy: self.cross_entropy,
            adamw.adamw: self.adamw,
        }

    def add_norm(self, *arguments: Any) -> None:
        x, branch, bias, *dropout, gain, shift, eps, rms, _, stream, normed, stats, centered = arguments
        like = branch if x is None else x
        rows, width = _rows(like)
        constants = width, _vector(width, x, branch, normed, bias, gain, shift), rms
        inputs = x, branch, bias, *_dropout(*dropout), gain, shift, float(eps)
        grid = Grid(self.machine(like.device), rows, _threads(width, each=24, most=1024))
        grid.run("norm.cu", "add_norm", constants, *inputs, stream, normed, stats, centered)

    def add_norm_backward(self, *arguments: Any) -> None:
        grad_stream, grad_normed, stream, stats, _, *dropout, gain, _, rms, _, _ = arguments[:-5]
        grad_x, grad_branch, *totals = arguments[-5:]
        like = grad_normed if grad_stream is None else grad_stream
        machine, (rows, width) = self.machine(like.device), _rows(like)
        constants = width, _vector(width, grad_stream, grad_normed, stream, grad_branch, gain), rms
        inputs = grad_stream, grad_normed, stream, stats, *_dropout(*dropout), gain, rows
        # A thread holds three sums and three inputs for each of its elements, and needs 80 registers for 8.
        threads = _threads(width, each=8, most=512)
        resident = min(16, 768 // threads)
        grid = Grid(machine, min(rows, resident * machine.multiprocessors), threads, resident)
        with _column_sums(machine, like, grid.blocks, totals) as parts:
            grid.run("norm.cu", "add_norm_backward", constants, *inputs, grad_x, grad_branch, *parts)

    def activate(self, up: Tensor, gate: Maybe, bias: Maybe, tanh: bool, hidden: Tensor) -> None:
        rows, width = _rows(up)
        vector, at_once = _vector(width, up, gate, bias), 4
        grid, _ = _strips(self.machine(up.device), width // vector, _ceil(rows, at_once), summing=False)
        grid.run("activation.cu", "activate", (width, vector, at_once, tanh), up, gate, bias, rows, hidden)

    def activate_backward(self, *arguments: Any) -> None:
        grad, up, gate, bias, tanh, hidden, grad_gate, grad_bias = arguments
        rows, width = _rows(up)
        vector, at_once = _vector(width, grad, up, gate, bias), 1
        grid, groups = _strips(self.machine(up.device), width // vector, rows, summing=bias is not None)
        with _column_sums(grid.machine, up, groups, [grad_bias]) as parts:
            constants = width, vector, at_once, tanh
            grid.run(
                "activation.cu", "activate_backward", constants, grad, up, gate, bias, rows, hidden, grad_gate, *parts
            )

    def rope(self, qkv: Tensor, positions: Tensor, theta: float, inverse: bool, turned: Tensor) -> None:
        self._move_heads(qkv, [qkv, None, None], [turned, None, None], positions, theta, inverse, None)

    def split_heads(self, qkv: Tensor, positions: Maybe, theta: float, *separate: Tensor) -> None:
        self._move_heads(qkv, [qkv, None, None], separate, positions, theta, False, None)

    def join_heads(self, *arguments: Any) -> None:
        query, key, value, positions, theta, _, packed, sums = arguments
        qkv = packed.view(*key.shape[:3], query.shape[2] // key.shape[2] + 2, key.shape[3])
        self._move_heads(qkv, [query, key, value], [qkv, None, None], positions, theta, True, sums)

    def _move_heads(
        self,
        qkv: Tensor,
        sources: Sequence[Maybe],
        targets: Sequence[Maybe],
        positions: Maybe,
        theta: float,
        inverse: bool,
        sums: Maybe,
    ) -> None:
        batch, length, kv_heads, slots, head_dim = qkv.shape
        if positions is not None and positions.shape != (batch, length):
            raise ValueError("rope takes one position for each token")
        part, count, tokens = head_dim if positions is None else head_dim // 2, kv_heads * slots, batch * length
        vector, at_once = _vector(part, *sources), 4 if positions is None else 2
        frequencies = None if positions is None else _frequencies(head_dim, theta, qkv.device)
        inputs = *sources, positions, frequencies, -1.0 if inverse else 1.0, tokens
        machine = self.machine(qkv.device)
        grid, groups = _strips(machine, count * part // vector, _ceil(tokens, at_once), sums is not None, resident=6)
        with _column_sums(machine, qkv.flatten(2), groups, [sums]) as parts:
            grid.run("heads.cu", "move_heads", (head_dim, vector, at_once, count, slots), *inputs, *targets, *parts)

    def logsumexp(self, logits: Tensor, size: int, lse: Tensor) -> None:
        self.cross_entropy(logits, size, None, 0, None, None, lse)

    def cross_entropy(
        self, logits: Tensor, size: int, labels: Maybe, first_id: int, lse: Maybe, grad: Maybe, losses: Tensor
    ) -> None:
        rows, width = _rows(logits)
        vector, kept = _vector(width, logits), 4
        # With two blocks on a multiprocessor, one reads while the other writes.
        grid = Grid(self.machine(logits.device), rows, _threads(width, each=kept * vector, most=512), resident=2)
        arguments = logits, size, labels, first_id, IGNORE, lse, grad, losses
        grid.run("cross_entropy.cu", "cross_entropy", (width, vector, kept), *arguments)

    def adamw(self, *arguments: Any) -> None:
        values, grads, first, second, steps, lr, beta1, beta2, weight_decay, eps, divisor, skip, _ = arguments
        chunk, blocks, entries = 2**13, 0, []
        for tensors in zip(values, grads, first, second, steps, strict=True):
            entries.append([*map(address, tensors), tensors[0].numel(), blocks])
            blocks += _ceil(tensors[0].numel(), chunk)
        vector = math.gcd(_WORD, *[start for entry in entries for start in entry[:4]]) // 4
        table = torch.tensor(entries, pin_memory=skip.is_cuda).to(skip.device, non_blocking=True)
        skipped = skip.float()
        torch._foreach_add_(steps, [1 - skipped] * len(steps))
        options = map(float, (lr, 1 - beta1, 1 - beta2, 1 - lr * weight_decay, eps))
        grid = Grid(self.machine(skip.device), blocks, threads=256)
        grid.run("adamw.cu", "adamw", (vector, chunk), table, len(entries), *options, divisor, skipped)


def _strips(machine: Machine, packs: int, rounds: int, summing: bool, resident: int = 8) -> tuple[Grid, int]:
    """A grid for `Strip`, and its number of groups: one for each round of rows, unless each must leave its sums."""
    tiles = _ceil(packs, _STRIP_THREADS)
    groups = min(rounds, max(1, resident * machine.multiprocessors // tiles)) if summing else rounds
    return Grid(machine, tiles * groups, _STRIP_THREADS, resident), groups


@contextmanager
def _column_sums(machine: Machine, like: Tensor, count: int, totals: Sequence[Maybe]) -> Iterator[list[Maybe]]:
    """For each total that is wanted, `count` rows for a kernel to fill, which are then summed into it."""
    wanted, width = [total for total in totals if total is not None], like.shape[-1]
    parts = like.new_empty((len(wanted), count, width), dtype=torch.float32)
    each = iter(parts.unbind())
    yield [None if total is None else next(each) for total in totals]
    grid = Grid(machine, len(wanted) * _ceil(width, _WARP), threads=512)
    grid.run("columns.cu", "sum_columns", (width,), parts, count, *wanted)


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _rows(tensor: Tensor) -> tuple[int, int]:
    return tensor.shape[:-1].numel(), tensor.shape[-1]


def _vector(width: int, *tensors: Maybe) -> int:
    """Elements in one access: a word of the narrowest dtype, or fewer where a row or a tensor does not start on one."""
    given = [tensor for tensor in tensors if tensor is not None]
    most = _WORD // min([tensor.itemsize for tensor in given])
    return math.gcd(most, width, *[tensor.data_ptr() // tensor.itemsize for tensor in given])


def _threads(width: int, each: int, most: int) -> int:
    """Whole warps, enough to give no thread more than `each` elements of a row if `most` threads allow it."""
    return min(most, _WARP * _ceil(width, _WARP * each))


def _dropout(keys: Maybe, positions: Maybe, site: Maybe, rate: float) -> tuple[Argument, ...]:
    return keys, positions, site, 1 if positions is None else positions.shape[1], int(rate * 2**32), 1 / (1 - rate)


@cache
def _frequencies(head_dim: int, theta: float, device: torch.device) -> Tensor:
    """The reference's own angles at position 1: a last-place difference here would grow with the position."""
    frequencies = rotary_angles(torch.ones((), device=device), head_dim, theta)
    # They are kept for all streams.
    if frequencies.is_cuda:
        torch.cuda.current_stream(device).synchronize()
    return frequencies
