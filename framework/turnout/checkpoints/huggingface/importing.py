"""A Hugging Face model as a `Pretrained`: checked in full when it is opened, and read shard by shard."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from torch import Tensor

from turnout.base.errors import UserError
from turnout.base.hub import CONFIG, Repository, open_tensors
from turnout.checkpoints.adaptation import Base
from turnout.checkpoints.huggingface.carried import collect
from turnout.checkpoints.huggingface.config import Described, read_config
from turnout.checkpoints.huggingface.tensors import Link, link_tensors
from turnout.checkpoints.pretrained import Pretrained
from turnout.contracts.architecture import Architecture
from turnout.contracts.block import STANDARD_LAYOUT
from turnout.contracts.shape import ModelShape
from turnout.contracts.tokenizer import DEFINITION, Tokenizer
from turnout.contracts.weight import Weight
from turnout.data.tokenizer import read_tokenizer
from turnout.registry.discovery import Registry

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_HEAD = "lm_head.weight"
"""What Transformers 5 calls every family's head, whatever the files that it reads and writes do."""
_FIRST_FIELDS = 17
"""Those of `ModelShape` that every fingerprint covers."""
_SLOW_TOKENIZERS = ("tokenizer.model", "vocab.json")
_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class _Stored:
    """A tensor in a file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def sample(self) -> Tensor:
        """Evenly spaced rows, in fp32. Training changes them all, so they tell one model from another."""
        with open_tensors(self.path) as file:
            tensor, rows = file.get_slice(self.name), self.shape[0]
            if len(self.shape) == 1:
                return torch.as_tensor(tensor[:], dtype=torch.float32)
            return torch.cat([tensor[row : row + 1] for row in range(0, rows, -(-rows // _SAMPLED_ROWS))]).float()


@dataclass(frozen=True)
class _Parameters:
    """The tensors that make up each of our parameters."""

    reference: str
    sources: dict[str, list[tuple[Link, _Stored]]]

    def check(self, names: Collection[str]) -> None:
        if different := sorted(set(names) ^ set(self.sources)):
            raise self._mismatch(different[0])

    @torch.no_grad()
    def load(self, shards: Sequence[Weight]) -> None:
        for shard in shards:
            for link, stored in self.sources[shard.name]:
                if any(part.parameter == shard.name and part.parameter_shape != shard.shape for part in link.parts):
                    raise self._mismatch(shard.name)
                if shard.values.numel() and (matrix := link.parts[0].within(shard)) is not None:
                    _fill(matrix, link, stored)

    def _mismatch(self, name: str) -> UserError:
        return UserError(
            f"block: this block has other parameters than {self.reference} fills, such as {name}. "
            "Leave `block` out, or use one with the same parameters."
        )


def open_hugging_face(reference: str, registry: Registry | None = None) -> Pretrained:
    """The model in a folder, or the one of that name on the Hub."""
    repository = Repository(reference)
    if (config := repository.read_json(CONFIG)) is None:
        raise UserError(f"{reference} is not a run, and has no {CONFIG} as a Hugging Face model does. Check the path.")
    try:
        described = read_config(config, registry or Registry.installed())
    except UserError as error:
        raise UserError(f"Cannot import {reference}: in its {CONFIG}, {error} Choose another model.") from None
    return open_described(repository, described)


def open_described(repository: Repository, described: Described) -> Pretrained:
    """The model whose config has been read."""
    reference, tokenizer = repository.reference, _tokenizer(repository)
    found = _list_tensors(repository, described.architecture)
    matched = _match(reference, link_tensors(described), found, f"{described.architecture.head}.weight")

    sources, digest = defaultdict(list), hashlib.sha256(_identity(described).encode())
    for link, stored in matched:
        sample = stored.sample()
        digest.update(sample.numpy().tobytes())
        parameters = {part.parameter for part in link.parts if part.parameter is not None}
        if not parameters and sample.any():
            raise UserError(
                f"Cannot import {reference}: it has a bias in {link.name} and none in its projections, and Turnout "
                "has those biases everywhere or nowhere. Choose another model."
            )
        for parameter in parameters:
            sources[parameter].append((link, stored))
    held, fingerprint = _Parameters(reference, dict(sources)), digest.hexdigest()[:16]
    return Pretrained(
        described.shape,
        tokenizer,
        fingerprint,
        Base(location=repository.location, fingerprint=fingerprint, vocab_size=described.shape.vocab_size),
        held.check,
        held.load,
        _DTYPES[matched[0][1].dtype],
        collect(repository),
        described.block_settings,
        block_is_exact=True,
    )


def _identity(described: Described) -> str:
    """The text of a model's settings. Saved runs hold its hash, so a later field shows only if it changes the model."""
    shape, names = described.shape, [field.name for field in fields(ModelShape)]
    first = {name: getattr(shape, name) for name in names[:_FIRST_FIELDS]}
    plain = ModelShape(**first)
    shown = first | {name: value for name in names if (value := getattr(shape, name)) != getattr(plain, name)}
    block = "" if described.block.options.layout == STANDARD_LAYOUT else repr(sorted(described.block_settings.items()))
    return f"ModelShape({', '.join(f'{name}={value!r}' for name, value in shown.items())}){block}"


def _tokenizer(repository: Repository) -> Tokenizer | None:
    if repository.find(DEFINITION) is not None:
        return read_tokenizer(repository, repository.reference)
    if slow := next(filter(repository.find, _SLOW_TOKENIZERS), None):
        raise UserError(
            f"{repository.reference} has its tokenizer in {slow}, and Turnout reads only {DEFINITION}. "
            "Transformers' AutoTokenizer.save_pretrained writes one."
        )
    return None


def _list_tensors(repository: Repository, architecture: Architecture) -> dict[str, _Stored]:
    """Every tensor in the files, by its full name. A model saved without its head leaves the trunk's name out."""
    found: dict[str, _Stored] = {}
    trunk, head = architecture.trunk, f"{architecture.head}.weight"
    for path in repository.weight_files():
        with open_tensors(path) as file:
            for name in file.offset_keys():
                full = head if name in (head, _HEAD) else f"{trunk}.{name.removeprefix(f'{trunk}.')}"
                if full in found:
                    raise UserError(f"{repository.reference} holds {name} twice. Copy or download it again.")
                tensor = file.get_slice(name)
                found[full] = _Stored(path, name, tuple(tensor.get_shape()), tensor.get_dtype())
    return {name: stored for name, stored in found.items() if not name.endswith(architecture.unused)}


def _match(
    reference: str, links: Sequence[Link], found: dict[str, _Stored], head_name: str
) -> list[tuple[Link, _Stored]]:
    """Each link's tensor, if the files hold just what the config describes."""

    def refuse(problem: str) -> UserError:
        return UserError(f"Cannot import {reference}: {problem}. Check that its files belong together.")

    head = None if links[-1].name == head_name else found.pop(head_name, None)
    if head is not None:
        # A tied embedding may be saved under either of its names, or both.
        found.setdefault(links[0].name, head)
    for link in links:
        if (stored := found.get(link.name)) is None:
            raise refuse(f"it has no tensor {link.name}")
        if stored.shape != link.shape:
            raise refuse(f"{stored.name} is {list(stored.shape)}, where its {CONFIG} means {list(link.shape)}")
        if stored.dtype not in _DTYPES:
            raise refuse(f"{stored.name} is quantized, as {stored.dtype}, and Turnout reads {', '.join(_DTYPES)}")
    if unused := found.keys() - {link.name for link in links}:
        raise refuse(f"its tensor {found[min(unused)].name} has no place in the model that its {CONFIG} describes")
    embedding = found[links[0].name]
    if head is not None and not (head.shape == embedding.shape and torch.equal(head.sample(), embedding.sample())):
        raise refuse(f"tie_word_embeddings is true, but {head.name} differs from {embedding.name}")
    return [(link, found[link.name]) for link in links]


def _fill(shard: Weight, link: Link, stored: _Stored) -> None:
    """Copy what a tensor has of a shard. The file is closed again, so that its pages do not pile up in this process."""
    rows, *others = (range(start, start + size) for start, size in zip(shard.offset, shard.values.shape, strict=True))
    columns = [slice(other.start, other.stop) for other in others]
    with open_tensors(stored.path) as file:
        tensor = file.get_slice(stored.name)
        for ours, theirs in link.overlaps(shard.name, rows):
            shard.values[ours] = tensor[(*columns, theirs)].t() if link.transposed else tensor[(theirs, *columns)]
