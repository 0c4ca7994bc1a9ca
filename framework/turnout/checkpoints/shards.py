"""Shards of tensors in the safetensors format of torch.distributed.checkpoint, which cannot run code."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from pydantic import BaseModel
from safetensors.torch import save_file
from torch import Tensor

from turnout.base.errors import UserError
from turnout.base.remote import RemotePath
from turnout.base.requests import concurrently
from turnout.base.storage import reading
from turnout.contracts.weight import Weight

_OFFSETS = "DCP_SHARDING_INFO"
_Read = Callable[[int, int], Tensor]
"""From an offset and a count to those bytes of a file."""
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Region(NamedTuple):
    """A rectangular part of a tensor."""

    offset: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def of(cls, shard: Weight) -> Self:
        return cls(tuple(shard.offset), tuple(shard.values.shape))

    @property
    def end(self) -> tuple[int, ...]:
        return tuple(start + length for start, length in zip(*self, strict=True))

    def overlap(self, other: "Region") -> "Region":
        offset, end = tuple(map(max, self.offset, other.offset)), map(min, self.end, other.end)
        return Region(offset, tuple(max(0, stop - start) for start, stop in zip(offset, end, strict=True)))

    def within(self, outer: "Region") -> tuple[slice, ...]:
        """The index of this region in a tensor that holds `outer`."""
        bounds = zip(self.offset, self.end, outer.offset, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in bounds)


class Index(BaseModel, frozen=True, defer_build=True):
    """Which file holds which part of each tensor, so that a rank opens only the files that it needs."""

    layouts: list[dict[str, Region]]
    """The ways in which tensors are divided among files. There are few, since layers are divided alike."""
    tensors: dict[str, int]
    """The layout of each."""

    @classmethod
    def of(cls, files: Mapping[str, Mapping[str, Region]]) -> Self:
        """From each file's regions, by tensor."""
        parts = defaultdict(list)
        for file, regions in files.items():
            for name, region in regions.items():
                parts[name].append((file, region))
        numbers: dict[tuple[tuple[str, Region], ...], int] = {}
        tensors = {name: numbers.setdefault(tuple(layout), len(numbers)) for name, layout in parts.items()}
        return cls(layouts=[dict(layout) for layout in numbers], tensors=tensors)

    @classmethod
    def from_headers(cls, folder: Path, files: Iterable[str]) -> Self:
        """The index of a checkpoint of format 1, which has none of its own."""
        regions = {}
        for name in files:
            with _ranges_of(folder / name) as (read, _):
                header = _Header.read(read).entries
            offsets = json.loads(header["__metadata__"][_OFFSETS])
            regions[name] = {
                tensor: Region(tuple(entry["saved_offsets"]), tuple(header[tensor]["shape"]))
                for tensor, entry in offsets.items()
            }
        return cls.of(regions)


def write_shards(path: Path, shards: Sequence[Weight]) -> dict[str, Region]:
    """Write one shard file, which PyTorch's `HuggingFaceStorageReader` also reads, and return its regions.

    PyTorch's matching writer would first copy the whole file into memory, and takes most of a second to import.
    """
    offsets = {shard.name: {"saved_offsets": shard.offset} for shard in shards}
    metadata = {_OFFSETS: json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt"}
    save_file({shard.name: shard.values for shard in shards}, path, metadata)
    return {shard.name: Region.of(shard) for shard in shards}


class ShardReader:
    """Fills any shards from a folder of shard files, however those were cut. It uses no collective.

    It reads ranges of bytes. Mapped files would count towards the process's memory beside the tensors they fill.
    """

    def __init__(self, folder: Path, index: Index) -> None:
        self._folder, self._index, self.tensors = folder, index, index.tensors.keys()
        self._shapes = [
            tuple(map(max, zip(*(region.end for region in layout.values()), strict=True))) for layout in index.layouts
        ]
        self._headers: dict[str, _Header] = {}
        self._sources: dict[tuple[int, Region], dict[str, Region]] = {}

    @torch.no_grad()
    def fill(self, shards: Sequence[Weight]) -> None:
        reads = defaultdict(list)
        for shard in shards:
            for name, stored in self._sources_of(shard).items():
                reads[name].append((shard, stored))
        for name, wanted in reads.items():
            with reading(self._folder / name), _ranges_of(self._folder / name) as (read, each):
                if name not in self._headers:
                    self._headers[name] = _Header.read(read)
                each(partial(_copy, self._headers[name], read), wanted)

    def _sources_of(self, shard: Weight) -> dict[str, Region]:
        """The files that hold a part of a shard, and the region of its tensor that each has."""
        if not math.prod(shard.shape):
            return {}
        layout, region = self._index.tensors.get(shard.name), Region.of(shard)
        if layout is None or self._shapes[layout] != tuple(shard.shape):
            raise UserError(
                f"{self._folder} has no {shard.name} of shape {list(shard.shape)}. "
                "Use the block and optimizer, with the options, that the run had."
            )
        if (layout, region) not in self._sources:
            stored = self._index.layouts[layout]
            counts = {file: math.prod(region.overlap(part).size) for file, part in stored.items()}
            if sum(counts.values()) != shard.values.numel():
                raise UserError(f"{self._folder} does not hold each element of {shard.name} exactly once.")
            self._sources[layout, region] = {file: stored[file] for file, count in counts.items() if count}
        return self._sources[layout, region]


class _Header(NamedTuple):
    """A safetensors file starts with its header's length, and then the header, which is JSON."""

    entries: dict[str, Any]
    data_start: int

    @classmethod
    def read(cls, read: _Read) -> Self:
        length = int.from_bytes(read(0, 8).numpy().tobytes(), "little")
        return cls(json.loads(read(8, length).numpy().tobytes()), 8 + length)

    def tensor(self, read: _Read, name: str, part: tuple[slice, ...]) -> Tensor:
        """A part of a stored tensor. Only its rows are read."""
        entry = self.entries[name]
        dtype, row = _DTYPES[entry["dtype"]], entry["shape"][1:]
        rows, row_bytes = part[0] if part else slice(0, 1), math.prod(row) * dtype.itemsize
        raw = read(
            self.data_start + entry["data_offsets"][0] + rows.start * row_bytes, (rows.stop - rows.start) * row_bytes
        )
        return raw.view(dtype).view(-1, *row)[:, *part[1:]] if part else raw.view(dtype).view(())


@torch.no_grad()
def _copy(header: _Header, read: _Read, wanted: tuple[Weight, Region]) -> None:
    shard, stored = wanted
    common = stored.overlap(Region.of(shard))
    shard.values[common.within(Region.of(shard))].copy_(header.tensor(read, shard.name, common.within(stored)))


@contextmanager
def _ranges_of(path: Path) -> Iterator[tuple[_Read, Callable[..., object]]]:
    """How to read a file's ranges, and how to call a function that does so for each of some items."""

    def reader(fill: Callable[[int, Any], int]) -> _Read:
        def read(start: int, count: int) -> Tensor:
            raw = torch.empty(count, dtype=torch.uint8, device="cpu")
            if fill(start, raw.numpy()) != count:
                raise OSError("it is shorter than when it was verified")
            return raw

        return read

    def from_disk(start: int, into: Any) -> int:
        file.seek(start)
        return file.readinto(into)

    if isinstance(path, RemotePath):
        yield reader(path.opened().read_into), concurrently
        return
    with path.open("rb") as file:
        yield reader(from_disk), lambda function, items: list(map(function, items))
