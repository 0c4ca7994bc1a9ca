"""What the files beside a tokenizer.json say, read as Transformers reads them, and folded into the definition.

The result needs no tokenizer class: a generic one gives the same ids from it.
"""

from collections.abc import Iterator
from typing import Any

from turnout.base.hub import Repository
from turnout.contracts.tokenizer import CONFIG

Json = dict[str, Any]

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
"""In the order in which Transformers gives ids to those that the vocabulary lacks."""
_OTHERS, _OTHERS_SINCE_5 = "additional_special_tokens", "extra_special_tokens"
_TEXT_END = "<|endoftext|>"
_CLASS_TOKENS = {
    "GPT2": {"bos_token": _TEXT_END, "eos_token": _TEXT_END, "unk_token": _TEXT_END},
    "GPTNeoX": {"bos_token": _TEXT_END, "eos_token": _TEXT_END, "unk_token": _TEXT_END},
    "Qwen2": {"eos_token": _TEXT_END, "unk_token": _TEXT_END, "pad_token": _TEXT_END},
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
"""What the tokenizer classes of causal models take for a token that the config leaves out."""
_NOT_KEPT = {"tokenizer_class", "auto_map", "backend", "name_or_path", "is_local", "local_files_only", "from_slow"}
"""Keys about the code or the machine that read the files."""


def read_settings(files: Repository) -> Json:
    """tokenizer_config.json, with what Transformers takes from the other files in its place."""
    config = files.read_json(CONFIG) or {}
    if "added_tokens_decoder" not in config:
        config |= files.read_json("special_tokens_map.json") or {}
        if added := files.read_json("added_tokens.json"):
            special = set(map(_content, _special_tokens(config)))
            config["added_tokens_decoder"] = {
                str(index): {"content": token, "special": token in special} for token, index in added.items()
            }
    templates = {
        name: text
        for name, file in {"default": "chat_template.jinja", **_named_templates(files)}.items()
        if (text := files.read_text(file)) is not None
    }
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return config


def fold_settings(parts: Json, config: Json, model_type: object) -> tuple[Json, Json]:
    """A parsed tokenizer.json with the config applied, and the config as Transformers 4 and 5 both read it.

    `model_type` is that of a model in the same folder, which gives the class where the config names none.
    """
    named = config.get("tokenizer_class") or ("GPT2" if model_type == "gpt2" else "")
    family, ids = named.removesuffix("Fast").removesuffix("Tokenizer"), model_ids(parts["model"])
    config = config | {
        role: token
        for role, token in _CLASS_TOKENS.get(family, {}).items()
        if role not in config and (token in ids or any(token == each["content"] for each in parts["added_tokens"]))
    }
    folded = parts | _class_options(parts, config, family) | {"added_tokens": _added_tokens(parts, config, ids)}
    return folded, _portable(config)


def added_token(token: str | Json, *, special: bool = True) -> Json:
    """An entry of `added_tokens` without its id, from a token's text or from some of its fields."""
    given = {"content": token} if isinstance(token, str) else token
    special = bool(given.get("special", special))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
    return {"content": given["content"]} | {flag: given.get(flag, default) for flag, default in flags.items()}


def _named_templates(files: Repository) -> dict[str, str]:
    return {
        name.rpartition("/")[2].removesuffix(".jinja"): name for name in files.glob("additional_chat_templates/*.jinja")
    }


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _special_tokens(config: Json) -> Iterator[str | Json]:
    extra = config.get(_OTHERS_SINCE_5)
    own_roles = [key for key in config if key.endswith("_token") and key not in _ROLES]
    named = [
        *(config.get(role) for role in (*_ROLES, *own_roles)),
        *(extra.values() if isinstance(extra, dict) else ()),
    ]
    listed = extra if extra and isinstance(extra, list) else config.get(_OTHERS) or []
    return (token for token in (*named, *listed) if token and isinstance(token, str | dict))


def model_ids(model: Json) -> dict[str, int]:
    vocabulary = model["vocab"]
    return vocabulary if isinstance(vocabulary, dict) else {piece: index for index, (piece, _) in enumerate(vocabulary)}


def _added_tokens(parts: Json, config: Json, ids: dict[str, int]) -> list[Json]:
    """The definition's added tokens and the config's. As in the library, a new one takes the next free id."""
    added = {token["content"]: token for token in parts["added_tokens"]}
    free = max(len(parts["model"]["vocab"]), *(token["id"] + 1 for token in added.values()), 0)
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokens = [added_token(token, special=False) for _, token in listed]
    known = {*added, *(token["content"] for token in tokens)}
    tokens += [
        added_token(token) | {"special": True} for token in _special_tokens(config) if _content(token) not in known
    ]
    for token in tokens:
        content = token["content"]
        if content not in added:
            added[content] = {"id": ids.get(content, free)}
            free += content not in ids
        added[content] = added[content] | token
    return list(added.values())


def _class_options(parts: Json, config: Json, family: str) -> Json:
    """The components that a tokenizer class sets from options in the config."""
    splitter, normalizer = parts.get("pre_tokenizer") or {}, parts.get("normalizer") or {}
    space = config.get("add_prefix_space")
    if family in ("GPT2", "GPTNeoX", "Roberta", "Bart") and splitter.get("type") == "ByteLevel":
        return {"pre_tokenizer": splitter | {"add_prefix_space": bool(space)}}
    if family == "Llama" and parts["model"].get("byte_fallback"):
        scheme = "never" if space is False else "always" if config.get("legacy") else "first"
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        steps: list[Json] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
        steps += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        steps += [] if space is False else [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]
        return {"normalizer": None, "pre_tokenizer": splitter, "decoder": {"type": "Sequence", "decoders": steps}}
    if family.endswith("Bert") and normalizer.get("type") == "BertNormalizer" and "do_lower_case" in config:
        return {"normalizer": normalizer | {"lowercase": config["do_lower_case"]}}
    return {}


def _portable(config: Json) -> Json:
    kept = {
        key: _content(value) if key.endswith("_token") else value
        for key, value in config.items()
        if key not in _NOT_KEPT and not key.endswith("_file")
    }
    # Transformers 4 fails on a list under the newer name.
    if isinstance(kept.get(_OTHERS_SINCE_5), list) and (listed := kept.pop(_OTHERS_SINCE_5)):
        kept[_OTHERS] = listed
    if kept.get(_OTHERS):
        kept[_OTHERS] = list(map(_content, kept[_OTHERS]))
    return kept
