"""From a name or a path to a tokenizer."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from turnout.base import hub
from turnout.base.errors import UserError
from turnout.base.hub import Repository
from turnout.base.storage import any_path
from turnout.contracts.tokenizer import CONFIG, DEFINITION, LABEL, STARTS, Tokenizer
from turnout.data.tokenizer.byte import ByteTokenizer
from turnout.data.tokenizer.downgrade import NEWER_FORMAT, downgrade
from turnout.data.tokenizer.huggingface import HuggingFaceTokenizer
from turnout.data.tokenizer.settings import fold_settings, read_settings

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
"""For a tokenizer whose files name no `eos_token`, such as a tokenizer.json on its own."""


def load_tokenizer(reference: str | Path) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that holds one, or a model on the Hugging Face Hub.

    A `Path` is never looked for on the Hub.
    """
    if isinstance(reference, str) and reference.lower() == ByteTokenizer.name:
        return ByteTokenizer()
    path = any_path(reference)
    if path.exists():
        folder, file = (path.parent, path.name) if path.is_file() else (path, DEFINITION)
        return read_tokenizer(Repository(str(folder)), str(path.absolute()), file)
    if isinstance(reference, Path) or reference.endswith(".json") or reference.startswith(("/", ".", "~")):
        raise UserError(f"The tokenizer {reference} does not exist. Check the path.")
    return read_tokenizer(Repository(reference), reference)


def read_tokenizer(files: Repository, name: str, file: str = DEFINITION) -> Tokenizer:
    """The tokenizer in a folder or on the Hub, from its definition in `file` and all the files beside that."""
    if (definition := files.read_text(file)) is None:
        raise UserError(f"{files.reference} has no {file}. Transformers' AutoTokenizer.save_pretrained writes one.")
    model = _model_beside(files)
    try:
        config = read_settings(files)
        starts, label = config.pop(STARTS, None), config.pop(LABEL, None)
        # The files of a checkpoint or a prepared folder are final. Without the key, its documents had no start token.
        saved = label is not None and model is None
        tokenizer = _parse(str(label or name), definition, json.dumps(config), json.dumps(model or {}), saved)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{files.find(file)} is not a Hugging Face {DEFINITION}, or the {CONFIG} beside it is damaged: {problem}. "
            "Copy or save it again."
        ) from error
    return tokenizer.with_start(bool(starts) or not saved)


def _model_beside(files: Repository) -> dict[str, Any] | None:
    """The config of the model that the tokenizer came with. A loose tokenizer.json may lie beside any config.json."""
    try:
        return dict(json.loads(files.read_bytes(hub.CONFIG) or b""))
    except (ValueError, TypeError):
        return None


@cache
def _parse(name: str, definition: str, config_json: str, model_json: str, saved: bool) -> Tokenizer:
    """Many prepared folders may hold the same tokenizer, and parsing a large one takes half a second."""
    parts, config, model = {"added_tokens": []} | json.loads(definition), *map(json.loads, (config_json, model_json))
    if parts.get("version") == NEWER_FORMAT:
        definition = json.dumps(parts := downgrade(parts), ensure_ascii=False)
    folded, config = fold_settings(parts, config, model.get("model_type"))
    # A definition that the settings leave alone stays byte for byte, as prepared folders record its hash.
    if folded != parts and not saved:
        parts, definition = folded, json.dumps(folded, ensure_ascii=False)
    if definition in ((plain := ByteTokenizer()).definition, plain.exported()[0]):
        return plain.replaced(config={key: config[key] for key in config.keys() & {"chat_template"}})
    if not config.get("eos_token") and (end := _unnamed_end(parts, model.get("eos_token_id"))):
        config["eos_token"] = end
    return HuggingFaceTokenizer(name, definition, config)


def _unnamed_end(parts: dict[str, Any], of_model: int | list[int] | None) -> str | None:
    """A usual end token that is special, or the one at which the model beside the tokenizer stops, or any usual one."""
    added, vocabulary = parts["added_tokens"], dict(parts["model"]["vocab"])
    special = {token["id"]: token["content"] for token in added if token["special"]}
    candidates = [
        *(token for token in _USUAL_ENDS if token in special.values()),
        *(special.get(index) for index in (of_model if isinstance(of_model, list) else [of_model])),
        *(token for token in _USUAL_ENDS if token in vocabulary or any(token == each["content"] for each in added)),
    ]
    return next(filter(None, candidates), None)
