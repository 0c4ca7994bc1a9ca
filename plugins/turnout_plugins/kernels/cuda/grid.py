"""The sizes of a launch, and the ways in which kernels share out a tensor."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from turnout_plugins.kernels.cuda.program import Argument, Program, kinds_of
from turnout_plugins.kernels.norm import Maybe

WARP = 32
WORD = 16
"""Bytes in the widest access."""
_STRIP_THREADS = 128
_TILE_SIDE = 128
_TILE_THREADS = 128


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


def strips(machine: Machine, packs: int, rounds: int, summing: bool, resident: int = 8) -> tuple[Grid, int]:
    """A grid for `Strip`, and its number of groups: one for each round of rows, unless each must leave its sums."""
    tiles = ceil(packs, _STRIP_THREADS)
    groups = min(rounds, max(1, resident * machine.multiprocessors // tiles)) if summing else rounds
    return Grid(machine, tiles * groups, _STRIP_THREADS, resident), groups


def tiles(machine: Machine, like: Tensor, *tensors: Maybe, resident: int) -> tuple[Grid, tuple[int, bool]]:
    """A grid for `Tile` over a matrix, and its template arguments, given the tensors that it reads and writes."""
    rows, width = as_rows(like)
    starts = [tensor.data_ptr() % min(WORD, 8 * tensor.itemsize) for tensor in (like, *tensors) if tensor is not None]
    grid = Grid(machine, ceil(rows, _TILE_SIDE) * ceil(width, _TILE_SIDE), _TILE_THREADS, resident)
    return grid, (width, rows % 8 == width % 8 == 0 and not any(starts))


@contextmanager
def column_sums(machine: Machine, like: Tensor, count: int, totals: Sequence[Maybe]) -> Iterator[list[Maybe]]:
    """For each total that is wanted, `count` rows for a kernel to fill, which are then summed into it."""
    wanted, width = [total for total in totals if total is not None], like.shape[-1]
    parts = like.new_empty((len(wanted), count, width), dtype=torch.float32)
    each = iter(parts.unbind())
    yield [None if total is None else next(each) for total in totals]
    grid = Grid(machine, len(wanted) * ceil(width, WARP), threads=512)
    grid.run("columns.cu", "sum_columns", (width,), parts, count, *wanted)


def ceil(count: int, size: int) -> int:
    return -(-count // size)


def as_rows(tensor: Tensor) -> tuple[int, int]:
    return tensor.shape[:-1].numel(), tensor.shape[-1]


def access(width: int, *tensors: Maybe) -> int:
    """Elements in one access: a word of the narrowest real dtype, or fewer where a row or tensor starts inside one."""
    given = [tensor for tensor in tensors if tensor is not None]
    most = WORD // max(2, min([tensor.itemsize for tensor in given]))
    return math.gcd(most, width, *[tensor.data_ptr() // tensor.itemsize for tensor in given])


def aligned[Given: (Tensor, Maybe)](tensor: Given) -> Given:
    """For a kernel that cannot do with narrower accesses."""
    return tensor if tensor is None or tensor.data_ptr() % WORD == 0 else tensor.clone()


def threads_for(width: int, each: int, most: int) -> int:
    """Whole warps, enough to give no thread more than `each` elements of a row if `most` threads allow it."""
    return min(most, WARP * ceil(width, WARP * each))
