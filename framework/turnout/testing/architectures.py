"""Checks of an architecture, against small random models that Transformers builds."""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from turnout.base.errors import UserError
from turnout.base.hub import CONFIG, WEIGHTS, Repository
from turnout.checkpoints.huggingface.config import Described, describe, write_config
from turnout.checkpoints.huggingface.exporting import export_model
from turnout.checkpoints.huggingface.importing import open_described
from turnout.checkpoints.huggingface.tensors import link_tensors
from turnout.contracts.architecture import Architecture
from turnout.model.generation.decoding import Network
from turnout.testing.fixtures import TOLERANCE, NotChecked, expect, local_model, noise, relative_error
from turnout.testing.lab import Lab

_SIZES = {"n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 8, "d_model": 32, "d_mlp": 40}
_SIZES |= {"max_positions": 64, "vocab_size": 67}
_IDS = [(5 + 11 * index) % 67 for index in range(24)]


def gives_the_logits_of_transformers(architecture: Architecture, lab: Lab) -> None:
    """Each of its examples, with every weight random, is imported with the logits that Transformers gives."""
    for values in _examples(architecture):
        with _saved_peer(architecture, values, lab) as (peer, described, folder):
            error = relative_error(_our_logits(described, folder, lab), _logits(peer))
        expect(
            error < TOLERANCE,
            f"The logits are {error:.1e} away from Transformers'. Compare `implied`, `config_keys` and `layer_names`, "
            "and the block's mathematics, with the family's modeling file.",
        )


def overlooks_no_setting(architecture: Architecture, lab: Lab) -> None:
    """If a number or a switch in the config is changed or left out, it follows Transformers or refuses."""
    values = next(_examples(architecture))
    with _saved_peer(architecture, values, lab) as (peer, described, folder):
        config, unchanged = described.config, _logits(peer)
        for key, variant in _variants(architecture, config):
            try:
                read = describe(architecture, variant, lab.registry)
            except UserError:
                continue
            if (expected := _logits_under(peer, variant)) is None:
                continue
            if (read.shape, read.block) == (described.shape, described.block):
                error = relative_error(unchanged, expected)
            else:
                error = relative_error(_our_logits(read, folder, lab), expected)
            expect(
                error < TOLERANCE,
                f"With {key}={variant[key]} the logits are {error:.1e} away from Transformers'. Map that key in "
                "`config_keys` or `read`, or put the one value that is implemented in `fixed`."
                if key in variant
                else f"Without {key} the logits are {error:.1e} away from Transformers'. Correct it in `defaults`.",
            )


def exports_what_it_imported(architecture: Architecture, lab: Lab) -> None:
    """Import then export gives equal tensors, and a config written from recipe keys alone gives the same logits."""
    for values in _examples(architecture):
        with _saved_peer(architecture, values, lab) as (peer, described, folder):
            model, out = open_described(Repository(str(folder)), described), folder / "export"
            out.mkdir()
            try:
                written = write_config(architecture, model.shape, described.block, {}, lab.registry)
            except UserError as error:
                raise UserError(f"`read` does not find in the config what `write` was given: {error}") from error
            export_model(model, written, None, out, torch.float32)
            before, after = (load_file(each / WEIGHTS) for each in (folder, out))
            same = before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
            expect(same, "The exported tensors, or their names, are not those that Transformers saved.")
            loaded = _transformers().AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
            expect(
                type(loaded).__name__ == architecture.class_name,
                f"Transformers loads the export as {type(loaded).__name__}. Set `class_name` to that.",
            )
            expect(
                relative_error(_logits(loaded), _logits(peer)) < TOLERANCE,
                "Transformers reads the exported config as another model. Make `write` give every key that matters, "
                "even where its value is in `defaults`.",
            )


def _transformers() -> Any:
    if find_spec("transformers") is None:
        raise NotChecked("Transformers is not installed.")
    transformers = import_module("transformers")
    transformers.logging.disable_progress_bar()
    return transformers


def _examples(architecture: Architecture) -> Iterator[dict[str, Any]]:
    keys = architecture.config_keys
    sizes = {keys[f"model.{key}"]: size for key, size in _SIZES.items() if f"model.{key}" in keys}
    for example in architecture.examples:
        yield sizes | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")) | example


def _build_peer(config: dict[str, Any]) -> Any:
    transformers = _transformers()
    with torch.random.fork_rng(devices=[]):
        built = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        return transformers.AutoModelForCausalLM.from_config(built).eval()


@contextmanager
def _saved_peer(architecture: Architecture, values: dict[str, Any], lab: Lab) -> Iterator[tuple[Any, Described, Path]]:
    """A model of Transformers', what the architecture reads in its config, and its folder."""
    if architecture.model_type not in _transformers().CONFIG_MAPPING:
        raise NotChecked(f"this version of Transformers has no model_type '{architecture.model_type}'.")
    peer = _build_peer(values | {"model_type": architecture.model_type})
    described = describe(architecture, json.loads(peer.config.to_json_string()), lab.registry)
    zeros = {link.name for link in link_tensors(described) if link.parts[0].parameter is None}
    for seed, (name, parameter) in enumerate(peer.named_parameters()):
        spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
        drawn = noise(*parameter.shape, seed=seed) * spread + (parameter.detach() if parameter.ndim == 1 else 0)
        parameter.detach().copy_(drawn * (name not in zeros))
    with tempfile.TemporaryDirectory(prefix="turnout-verify-") as folder:
        peer.save_pretrained(folder)
        yield peer, describe(architecture, json.loads(Path(folder, CONFIG).read_bytes()), lab.registry), Path(folder)


def _variants(architecture: Architecture, config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The config with one value changed, or left out. Sizes stay, so that the same weights serve."""
    sizes = {architecture.config_keys.get(f"model.{key}") for key in (*_SIZES, "tie_embeddings")}
    for key, value in config.items():
        if isinstance(value, int | float) and key not in sizes:
            yield key, config | {key: not value if isinstance(value, bool) else 2 * value or 0.5}
            if key in architecture.defaults:
                yield key, {other: kept for other, kept in config.items() if other != key}


def _logits_under(peer: Any, config: dict[str, Any]) -> Tensor | None:
    """Those of the same weights under another config, unless it is invalid or has other tensors."""
    try:
        other = _build_peer(config)
        other.load_state_dict(peer.state_dict())
        return _logits(other)
    except Exception:
        return None


@torch.no_grad()
def _logits(peer: Any) -> Tensor:
    logits: Tensor = peer(torch.tensor([_IDS]), use_cache=False, return_dict=True).logits[0]
    return logits


@torch.no_grad()
def _our_logits(described: Described, folder: Path, lab: Lab) -> Tensor:
    model = open_described(Repository(str(folder)), described)
    block = described.block.options.model_copy(update={"kernels": "turnout/reference"})
    local = local_model(model.shape, block, registry=lab.registry)
    model.load(local.weights)
    network = Network(local.model.eval(), local.model.projection, block)
    return network.logits(network.hidden_of_all(_IDS))


CHECKS = (gives_the_logits_of_transformers, overlooks_no_setting, exports_what_it_imported)
