"""A run's adapter as a folder that PEFT loads onto the base model."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from turnout.base.errors import UserError
from turnout.base.storage import any_path
from turnout.checkpoints.adaptation import Adaptation
from turnout.checkpoints.huggingface.config import Described
from turnout.checkpoints.huggingface.exporting import narrowed, read_tensor, write_json, write_tokenizer
from turnout.checkpoints.huggingface.folder import ADAPTER_CONFIG
from turnout.checkpoints.huggingface.tensors import Link, link_tensors
from turnout.checkpoints.merging import adapter_builder, read_adapter
from turnout.checkpoints.pretrained import Pretrained, is_run
from turnout.contracts.tokenizer import Tokenizer
from turnout.model.adapter import LowRank
from turnout.model.tuning import matches
from turnout.registry.discovery import Registry

_WEIGHTS, _PREFIX = "adapter_model.safetensors", "base_model.model"
_EMBEDDINGS = ("tokens.weight", "output.weight")

Updates = Mapping[str, Sequence[LowRank]]
"""By the name of the weight that they are added to."""


def export_adapter(
    model: Pretrained,
    described: Described,
    tokenizer: Tokenizer | None,
    folder: Path,
    dtype: torch.dtype,
    registry: Registry,
) -> dict[str, Any]:
    """Write the adapter of an unmerged model into an empty folder, and return its config."""
    adaptation = model.adaptation
    assert adaptation is not None
    assert adaptation.base is not None
    updates, links = dict(_updates(model, adaptation, registry)), link_tensors(described, model.shape)
    pairs = {link.name.removesuffix(".weight"): pair for link in links if (pair := _pair(link, updates))}
    (rank, scale), _ = Counter((len(a), scale) for a, _, scale in pairs.values()).most_common(1)[0]
    tensors = {f"{module}.lora_A.weight": a for module, (a, _, _) in pairs.items()}
    tensors |= {f"{module}.lora_B.weight": b * (own / scale) for module, (_, b, own) in pairs.items()}

    # PEFT loads any of the base's own tensors that the file has.
    changed = [*adaptation.adapter["also_train"], *_EMBEDDINGS * (model.shape.vocab_size > adaptation.base.vocab_size)]
    for link in links:
        if any(part.parameter and matches(part.parameter, changed) for part in link.parts):
            module, _, kind = link.name.rpartition(".")
            tensors[f"{module}.base_layer.{kind}" if module in pairs else link.name] = read_tensor(model, link)
    stored = {f"{_PREFIX}.{name}": narrowed(name, tensor, dtype) for name, tensor in tensors.items()}
    (folder / _WEIGHTS).write_bytes(save(stored, {"format": "pt"}))
    if tokenizer is not None:
        write_tokenizer(folder, tokenizer, imported=bool(model.carried))

    ranks = {module: len(a) for module, (a, _, _) in pairs.items() if len(a) != rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **_base_keys(adaptation.base.location),
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _whole(scale * rank),
        "lora_dropout": adaptation.adapter.get("dropout", 0.0),
        "rank_pattern": ranks,
        "alpha_pattern": {module: _whole(scale * own) for module, own in ranks.items()},
        "target_modules": _shortest(list(pairs), links),
        "fan_in_fan_out": described.architecture.transposed,
        "bias": "none",
    }
    write_json(folder / ADAPTER_CONFIG, config)
    return config


def _updates(model: Pretrained, adaptation: Adaptation, registry: Registry) -> Iterator[tuple[str, Sequence[LowRank]]]:
    builder = adapter_builder(adaptation, registry)
    for target in adaptation.targets:
        if (updates := read_adapter(model, builder, target).low_rank()) is None:
            raise UserError(
                f"The adapter {adaptation.adapter['name']} is no low-rank update, which is all that --adapter writes. "
                "Leave that flag out to export the merged model."
            )
        yield f"{target.name}.weight", updates


def _pair(link: Link, updates: Updates) -> tuple[Tensor, Tensor, float] | None:
    """PEFT's A, B and scale for one of Transformers' weights.

    Where that joins several projections, as GPT-2's `c_attn` does, their pairs become one of their summed rank.
    """
    heights = [sum(map(len, rows.runs)) for rows in link.parts]
    downs, ups, scale = [], [], None
    for place, rows in enumerate(link.parts):
        for part, a, b, own in updates.get(rows.parameter or "", ()):
            if rows.expert is not None:
                a, b = a[rows.expert], b[rows.expert]
            index = torch.cat([torch.arange(run.start, run.stop) for run in rows.runs])
            if part.spread(torch.ones(part.outputs, 1))[index].any():
                scale, up = scale or own, b.new_zeros(sum(heights), len(a))
                up.split(heights)[place].copy_(part.spread(b)[index] * (own / scale))
                downs.append(a)
                ups.append(up)
    return None if scale is None else (torch.cat(downs), torch.cat(ups, dim=1), scale)


def _base_keys(location: str) -> dict[str, str | None]:
    """Transformers cannot open a run, so the user names its export when loading."""
    if any_path(location).is_absolute():
        return {"base_model_name_or_path": None if is_run(any_path(location)) else location}
    name, _, revision = location.partition("@")
    return {"base_model_name_or_path": name, "revision": revision}


def _shortest(modules: list[str], links: Sequence[Link]) -> list[str]:
    """Their last words, such as `q_proj`, if those name no other module. Inference servers expect that form."""
    words = {module.rpartition(".")[2] for module in modules}
    named = {module for link in links if (module := link.name.rpartition(".")[0]).rpartition(".")[2] in words}
    return sorted(words) if named == set(modules) else modules


def _whole(number: float) -> int | float:
    return round(number) if abs(number - round(number)) < 1e-9 else number
