"""A model as a folder that Transformers loads. It is written a few rows at a time, whatever the size of the model."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout.base.errors import UserError
from turnout.base.hub import CONFIG, INDEX, WEIGHTS
from turnout.checkpoints.huggingface.carried import GENERATION, SENTENCEPIECE, generation_config, with_special_ids
from turnout.checkpoints.huggingface.config import Described
from turnout.checkpoints.huggingface.tensors import Link, link_tensors
from turnout.checkpoints.pretrained import Pretrained
from turnout.contracts.tokenizer import CONFIG as TOKENIZER_CONFIG
from turnout.contracts.tokenizer import DEFINITION, GENERIC_CONFIG, Tokenizer

SHARD_BYTES = 5 * 10**9
_PIECE_ELEMENTS = 2**22
_ROLES = ("bos_token", "eos_token", "pad_token")
_SAFETENSORS_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def export_model(
    model: Pretrained,
    described: Described,
    tokenizer: Tokenizer | None,
    folder: Path,
    dtype: torch.dtype,
    stops: Sequence[int] = (),
) -> dict[str, Any]:
    """Write a model as `described` into an empty folder, and return the config. Generation also ends at `stops`."""
    links, rows = link_tensors(described, model.shape), model.shape.vocab_size
    model.check_parameters({part.parameter for link in links for part in link.parts if part.parameter})
    _write_weights(folder, model, links, dtype)
    if tokenizer is None:
        ids: dict[str, int | None] = dict.fromkeys(f"{role}_id" for role in _ROLES)
    else:
        ids = write_tokenizer(folder, tokenizer, imported=bool(model.carried))
    if SENTENCEPIECE in model.carried:
        (folder / SENTENCEPIECE).write_bytes(model.carried[SENTENCEPIECE])
    unused = range(tokenizer.vocab_size if tokenizer else rows, rows)
    write_json(folder / GENERATION, generation_config(model.carried, ids, unused, stops))
    # Transformers 4 reads the first name for the dtype, and Transformers 5 the second.
    dtypes = dict.fromkeys(("torch_dtype", "dtype"), str(dtype).removeprefix("torch."))
    write_json(folder / CONFIG, config := with_special_ids(described.config, ids) | dtypes)
    return config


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
    write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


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
            for piece in [read_tensor(model, link)] if link.transposed else _pieces(model, link):
                file.write(narrowed(link.name, piece, dtype).view(torch.uint8).numpy().data)


def narrowed(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous values in the dtype to store."""
    if dtype == torch.float16 and values.abs().max() > torch.finfo(dtype).max:
        raise UserError(f"{name} has values that are too large for fp16. Export bf16 or fp32.")
    return values.to(dtype).contiguous()


def read_tensor(model: Pretrained, link: Link) -> Tensor:
    """One of Transformers' tensors, whole and in fp32."""
    rows = torch.cat(list(_pieces(model, link)))
    return rows.t() if link.transposed else rows


def _pieces(model: Pretrained, link: Link) -> Iterator[Tensor]:
    """A tensor's rows in fp32, some at a time."""
    for part in link.parts:
        row_shape = part.row_shape
        step = max(1, _PIECE_ELEMENTS // math.prod(row_shape))
        for first, stop in ((first, run.stop) for run in part.runs for first in run[::step]):
            piece = torch.zeros(min(step, stop - first), *row_shape)
            if part.parameter is not None:
                model.load([part.shard(piece, first)])
            yield piece


def write_tokenizer(folder: Path, tokenizer: Tokenizer, *, imported: bool) -> dict[str, int | None]:
    """Returns the ids of its special tokens, under the keys that a model's config has for them."""
    definition, config = tokenizer.exported(imported=imported)
    (folder / DEFINITION).write_text(definition, encoding="utf-8")
    write_json(folder / TOKENIZER_CONFIG, GENERIC_CONFIG | config)
    ids = tokenizer.vocabulary() | {
        token["content"]: token["id"] for token in json.loads(definition).get("added_tokens", ())
    }
    special = {f"{role}_id": ids.get(config.get(role, "")) for role in _ROLES}
    return special | {"bos_token_id": tokenizer.start_id}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
