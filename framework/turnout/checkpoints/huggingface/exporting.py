"""A run as a folder that Transformers loads. It is written a few rows at a time, whatever the size of the model."""

import json
import math
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout.base.errors import RunError, UserError, suggestion
from turnout.base.hub import CONFIG, INDEX, WEIGHTS
from turnout.base.storage import sync
from turnout.checkpoints.format import Checkpoint
from turnout.checkpoints.huggingface.architectures import architecture_for
from turnout.checkpoints.huggingface.config import write_config
from turnout.checkpoints.huggingface.tensors import Link, link_tensors
from turnout.checkpoints.pretrained import Pretrained, choose_tokenizer, open_run, was_imported
from turnout.contracts.block import STANDARD_LAYOUT
from turnout.contracts.precision import DTYPES
from turnout.contracts.tokenizer import DEFINITION, Tokenizer
from turnout.contracts.weight import Weight

SHARD_BYTES = 5 * 10**9
_PIECE_ELEMENTS = 2**22
_DRAFT = ".unfinished-export-"
_SAFETENSORS_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def export_run(run: Path, folder: Path, dtype_name: str, tokenizer_name: str) -> dict[str, Any]:
    """Write a run's newest checkpoint into a new or empty folder, and return the config."""
    dtype = next((dtype for name, dtype in DTYPES.items() if name == dtype_name.lower()), None)
    if dtype is None:
        raise UserError(f"There is no dtype '{dtype_name}'. {suggestion(dtype_name, DTYPES)}")
    with _filling(folder) as draft:
        saved = open_run(run)
        model, shape = Pretrained.of(saved), saved.state.shape
        if saved.state.block_layout != STANDARD_LAYOUT:
            raise UserError(
                f"{run} was trained with the block {saved.state.recipe['block']['name']}, which no Transformers "
                "architecture is known to match. A block that has the standard one's parameters and mathematics "
                "says so with `layout = STANDARD_LAYOUT`. This run still works with eval and generate."
            )
        architecture = architecture_for(shape)
        links = link_tensors(architecture, shape)
        model.check_parameters({link.parameter for link in links if link.parameter})
        tokenizer = choose_tokenizer(model.tokenizer, tokenizer_name, shape)

        _write_weights(draft, model, links, dtype)
        if tokenizer is None:
            warnings.warn(f"{run} records no tokenizer, so none is written. --tokenizer names one.", stacklevel=2)
        else:
            _write_tokenizer(draft, tokenizer, saved)
        special, stored = _special_ids(tokenizer), str(dtype).removeprefix("torch.")
        # Transformers 4 reads the first name for the dtype, and Transformers 5 the second.
        config = write_config(architecture, shape) | special | {"torch_dtype": stored, "dtype": stored}
        _write_json(draft / CONFIG, config)
        _write_json(draft / "generation_config.json", special | _never_sampled(tokenizer, shape.vocab_size))
    return config


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """A hidden folder whose files move into `folder` at the end. The config goes last: without it nothing loads."""
    try:
        existed = folder.exists()
        if existed and (not folder.is_dir() or any(not path.name.startswith(_DRAFT) for path in folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another; export overwrites nothing.")
        for abandoned in folder.glob(f"{_DRAFT}*"):
            shutil.rmtree(abandoned)
        folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=folder))
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    try:
        yield draft
        files = sorted(draft.iterdir(), key=lambda path: path.name == CONFIG)
        for path in files:
            sync(path)
        for path in files:
            path.rename(folder / path.name)
            sync(folder)
    except OSError as error:
        raise RunError(f"Could not write {folder}: {error.strerror or error}. The run is unchanged.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if not existed:
            with suppress(OSError):
                folder.rmdir()


def _write_weights(folder: Path, model: Pretrained, links: Sequence[Link], dtype: torch.dtype) -> None:
    sizes = {link.name: math.prod(link.shape) * dtype.itemsize for link in links}
    shards: list[list[Link]] = []
    room = 0
    for link in links:
        if sizes[link.name] > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(link)
        room -= sizes[link.name]
    if len(shards) == 1:
        _write_file(folder / WEIGHTS, model, links, dtype)
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_file(folder / name, model, shard, dtype)
        places |= {link.name: name for link in shard}
    _write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


def _write_file(path: Path, model: Pretrained, links: Sequence[Link], dtype: torch.dtype) -> None:
    """A safetensors file: the length of a JSON header, the header, and each tensor's bytes.

    The library's own writer needs all of a file's tensors in memory at once.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for link in links:
        start, end = end, end + math.prod(link.shape) * dtype.itemsize
        header[link.name] = {"dtype": _SAFETENSORS_DTYPES[dtype], "shape": link.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for link in links:
            pieces = _pieces(model, link)
            for piece in [torch.cat(list(pieces)).t()] if link.transposed else pieces:
                if dtype == torch.float16 and piece.abs().max() > torch.finfo(dtype).max:
                    raise UserError(f"{link.parameter} has values that are too large for fp16. Export bf16 or fp32.")
                file.write(piece.to(dtype).contiguous().view(torch.uint8).numpy().data)


def _pieces(model: Pretrained, link: Link) -> Iterator[Tensor]:
    """A tensor's rows in fp32, some at a time."""
    row_shape = link.parameter_shape[1:]
    step = max(1, _PIECE_ELEMENTS // math.prod(row_shape))
    for run in link.runs:
        for first in run[::step]:
            piece = torch.zeros(min(step, run.stop - first), *row_shape)
            if link.parameter is not None:
                model.load([Weight(link.parameter, link.parameter_shape, piece, (first, *(0 for _ in row_shape)))])
            yield piece


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, saved: Checkpoint) -> None:
    tokenizer.save(folder)
    if tokenizer.start and not was_imported(saved.state):
        # Transformers would put a start token before each prompt, and this model has never seen one.
        _write_json(folder / DEFINITION, json.loads(tokenizer.definition) | {"post_processor": None})


def _special_ids(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    """Null where there is no such token, or Transformers would take its architecture's usual id for one."""
    ids, tokens = (tokenizer.vocabulary(), tokenizer.config) if tokenizer else ({}, {})
    return {f"{role}_id": ids.get(tokens.get(role, "")) for role in ("bos_token", "eos_token")}


def _never_sampled(tokenizer: Tokenizer | None, vocab_size: int) -> dict[str, list[int]]:
    """The rows that `model.vocab_size` added beyond the tokenizer's ids."""
    unused = list(range(tokenizer.vocab_size, vocab_size)) if tokenizer else []
    return {"suppress_tokens": unused} if unused else {}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
