"""Boxes of tensors in the safetensors format of torch.distributed.checkpoint, which cannot run code."""

__lazy_modules__ = [
    "torch.distributed.checkpoint",
    "torch.distributed.checkpoint.metadata",
    "torch.distributed.checkpoint.planner_helpers",
]

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultLoadPlanner, HuggingFaceStorageReader, LoadPlan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from turnout.base.errors import UserError
from turnout.contracts.weight import Weight


def write_boxes(path: Path, boxes: Sequence[Weight]) -> None:
    """Write boxes as one shard file, which `HuggingFaceStorageReader` reads.

    Its matching writer would first copy the whole file into memory, and takes most of a second to import.
    """
    offsets = {box.name: {"saved_offsets": box.offset} for box in boxes}
    metadata = {"DCP_SHARDING_INFO": json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt"}
    save_file({box.name: box.values for box in boxes}, path, metadata)


class ShardReader:
    """Fills any boxes from a folder of shard files, however those were cut. It uses no collective."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._reader = folder, HuggingFaceStorageReader(str(folder))
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, is_coordinator=True)

    @torch.no_grad()
    def fill(self, boxes: Sequence[Weight]) -> None:
        items = []
        for box in boxes:
            stored = self._metadata.state_dict_metadata.get(box.name)
            if not isinstance(stored, TensorStorageMetadata) or stored.size != box.shape:
                raise UserError(
                    f"{self._folder} has no {box.name} of shape {list(box.shape)}. "
                    "Use the block and optimizer, with the options, that the run had."
                )
            chunk = ChunkStorageMetadata(torch.Size(box.offset), box.values.shape)
            reads = create_read_items_for_chunk_list(box.name, stored, [chunk]) if box.values.numel() else []
            if sum(read.lengths.numel() for read in reads) != box.values.numel():
                raise UserError(f"{self._folder} does not hold each element of {box.name} exactly once.")
            items += reads

        values = {box.name: box.values for box in boxes}

        class IntoBoxes(DefaultLoadPlanner):
            def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
                return values[index.fqn]

        self._reader.read_data(LoadPlan(items), IntoBoxes()).wait()
