"""How each operation is laid out on a GPU: its kernel, the sizes of its blocks and grid, and its arguments."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from turnout.api import IGNORE, rotary_angles
from turnout_plugins.kernels import activation, cross_entropy, norm, rope
from turnout_plugins.kernels.cuda.program import Argument, Program, kinds_of
from turnout_plugins.kernels.op import Function, Op

Maybe = Tensor | None

_WARP = 32
_WORD = 16
"""Bytes in the widest access."""
TUNE = dict(nf=24, nb=8, nbt=768, ar=4, abr=2, abt=1024, at=128, cet=512, cek=8, cer=2, vec=8, rt=256)


class Machine(Protocol):
    """What runs kernels: a GPU, or in tests an imitation of one."""

    multiprocessors: int

    def run(self, program: Program, blocks: int, arguments: Sequence[Argument]) -> None: ...


@dataclass(frozen=True)
class Launches:
    """The kernel of each op. It takes the op's arguments and then its outputs, as `Op.kernel` describes."""

    machine: Callable[[torch.device], Machine]

    def by_op(self) -> dict[Op, Function]:
        return {
            norm.add_norm: self.add_norm,
            norm.add_norm_backward: self.add_norm_backward,
            activation.activate: self.activate,
            activation.activate_backward: self.activate_backward,
            rope.rope: self.rope,
            cross_entropy.logsumexp: self.logsumexp,
            cross_entropy.cross_entropy: self.cross_entropy,
        }

    def add_norm(
        self, x: Maybe, branch: Maybe, bias: Maybe, keys: Maybe, positions: Maybe, site: Maybe, rate: float,
        gain: Maybe, shift: Maybe, eps: float, rms: bool, dtype: torch.dtype,
        stream: Maybe, normed: Maybe, stats: Maybe,
    ) -> None:  # fmt: skip
        like = _first(x, branch)
        rows, width = _rows(like)
        vector = _vector(width, x, branch, normed, bias, gain, shift)
        threads = _threads(width, each=TUNE["nf"], most=1024)
        dropout = _dropout(keys, positions, site, rate)
        arguments = x, branch, bias, *dropout, gain, shift, eps, stream, normed, stats
        self._run(like, "norm.cu", "add_norm", rows, threads, 1, (width, vector, rms), arguments)

    def add_norm_backward(
        self, grad_stream: Maybe, grad_normed: Maybe, stream: Maybe, stats: Maybe, bias: Maybe,
        keys: Maybe, positions: Maybe, site: Maybe, rate: float, gain: Maybe, shift: Maybe, rms: bool,
        x_dtype: torch.dtype | None, branch_dtype: torch.dtype | None,
        grad_x: Maybe, grad_branch: Maybe, *totals: Maybe,
    ) -> None:  # fmt: skip
        like = _first(grad_stream, grad_normed)
        rows, width = _rows(like)
        vector = _vector(width, grad_stream, grad_normed, stream, grad_branch, gain)
        threads = _threads(width, each=TUNE["nb"], most=512)
        resident = min(16, max(1, TUNE["nbt"] // threads))
        blocks = min(rows, resident * self.machine(like.device).multiprocessors)
        with self._column_sums(like, blocks, totals) as parts:
            dropout = _dropout(keys, positions, site, rate)
            arguments = grad_stream, grad_normed, stream, stats, *dropout, gain, rows, grad_x, grad_branch, *parts
            self._run(like, "norm.cu", "add_norm_backward", blocks, threads, resident, (width, vector, rms), arguments)

    def activate(self, up: Tensor, gate: Maybe, bias: Maybe, tanh: bool, hidden: Tensor) -> None:
        rows, width = _rows(up)
        vector, threads, at_once = _vector(width, up, gate, bias), TUNE["at"], TUNE["ar"]
        blocks = _ceil(width, threads * vector) * _ceil(rows, at_once)
        constants, arguments = (width, vector, at_once, tanh), (up, gate, bias, rows, hidden)
        self._run(up, "activation.cu", "activate", blocks, threads, 1, constants, arguments)

    def activate_backward(
        self, grad: Tensor, up: Tensor, gate: Maybe, bias: Maybe, tanh: bool,
        hidden: Tensor, grad_gate: Maybe, grad_bias: Maybe,
    ) -> None:  # fmt: skip
        rows, width = _rows(up)
        vector, threads, at_once = _vector(width, grad, up, gate, bias), TUNE["at"], TUNE["abr"]
        tiles, groups, resident = _ceil(width, threads * vector), _ceil(rows, at_once), TUNE["abt"] // threads
        if bias is not None:
            groups = min(groups, max(1, resident * self.machine(up.device).multiprocessors // tiles))
        with self._column_sums(up, groups, [grad_bias]) as parts:
            constants, arguments = (
                (width, vector, at_once, tanh),
                (grad, up, gate, bias, rows, hidden, grad_gate, *parts),
            )
            self._run(up, "activation.cu", "activate_backward", tiles * groups, threads, resident, constants, arguments)

    def rope(self, qkv: Tensor, positions: Tensor, theta: float, inverse: bool, turned: Tensor) -> None:
        *_, groups, slots, head_dim = qkv.shape
        vector, threads = _vector(head_dim // 2, qkv), TUNE["rt"]
        blocks = _ceil(qkv.numel(), 2 * vector * threads)
        frequencies = _frequencies(head_dim, theta, qkv.device)
        arguments = qkv, positions, frequencies, -1.0 if inverse else 1.0, positions.numel(), turned
        self._run(qkv, "rope.cu", "rope", blocks, threads, 1, (head_dim, vector, groups * slots, slots), arguments)

    def logsumexp(self, logits: Tensor, size: int, lse: Tensor) -> None:
        self.cross_entropy(logits, size, None, 0, None, None, lse)

    def cross_entropy(
        self, logits: Tensor, size: int, labels: Maybe, first_id: int, lse: Maybe, grad: Maybe, losses: Tensor
    ) -> None:
        rows, width = _rows(logits)
        vector = _vector(width, logits)
        threads = _threads(width, each=TUNE["cek"] * vector, most=TUNE["cet"])
        constants, arguments = (width, vector, TUNE["cek"]), (logits, size, labels, first_id, IGNORE, lse, grad, losses)
        self._run(logits, "cross_entropy.cu", "cross_entropy", rows, threads, TUNE["cer"], constants, arguments)

    @contextmanager
    def _column_sums(self, like: Tensor, count: int, totals: Sequence[Maybe]) -> Iterator[list[Maybe]]:
        """For each total that is wanted, `count` rows for a kernel to fill, which are then summed into it."""
        wanted, width = [total for total in totals if total is not None], like.shape[-1]
        parts = like.new_empty((len(wanted), count, width), dtype=torch.float32)
        each = iter(parts.unbind())
        yield [None if total is None else next(each) for total in totals]
        blocks = len(wanted) * _ceil(width, _WARP)
        self._run(like, "columns.cu", "sum_columns", blocks, 512, 1, (width,), (parts, count, *wanted))

    def _run(
        self, like: Tensor, file: str, function: str, blocks: int, threads: int, resident: int,
        constants: tuple[int, ...], arguments: Sequence[Argument],
    ) -> None:  # fmt: skip
        if blocks:
            program = Program(file, function, threads, resident, constants, kinds_of(arguments))
            self.machine(like.device).run(program, blocks, arguments)


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _first(*tensors: Maybe) -> Tensor:
    return next(tensor for tensor in tensors if tensor is not None)


def _rows(tensor: Tensor) -> tuple[int, int]:
    return tensor.shape[:-1].numel(), tensor.shape[-1]


def _vector(width: int, *tensors: Maybe) -> int:
    """Elements in one access: a word of the narrowest dtype, or fewer where a row or a tensor does not start on one."""
    given = [tensor for tensor in tensors if tensor is not None]
    most = min(TUNE["vec"], _WORD // min([tensor.itemsize for tensor in given]))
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
