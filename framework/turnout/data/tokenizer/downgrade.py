"""A tokenizer.json as `tokenizers` 1.0 saves it, rewritten in the older format that every version reads.

Transformers reads only the older one, so an export needs it.
"""

from typing import Any

from turnout.data.tokenizer.settings import Json, model_ids

NEWER_FORMAT = "2.0"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
"""The pattern that is built into the older format's `ByteLevel`."""


def downgrade(parts: Json) -> Json:
    """Raises `ValueError` for a tokenizer that the older format cannot describe."""
    model = dict(parts["model"])
    byte_level = model.pop("byte_level", False)
    splitter, spaces = _plain_patterns(parts.get("pre_tokenizer")), parts.get("piece_normalizer")
    steps = splitter.get("pretokenizers", [splitter]) if splitter else []
    if byte_level and (not spaces or spaces["type"] == "PrefixSpace"):
        steps = _with_byte_level(steps, prefix_space=bool(spaces))
    elif spaces and spaces["type"] == "Metaspace" and not byte_level:
        steps = _with_metaspace(steps, spaces)
    elif spaces:
        raise _inexpressible()
    added = [{key: value for key, value in token.items() if key != "control"} for token in parts["added_tokens"]]
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": _plain_patterns(parts.get("normalizer")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if len(steps) > 1 else next(iter(steps), None),
        "post_processor": _post_processor(parts.get("post_processor"), added, model),
        "decoder": _plain_patterns(parts.get("decoder")),
        "model": model,
    }


def _inexpressible() -> ValueError:
    return ValueError("its piece_normalizer has no equivalent in the format that Transformers reads")


def _plain_patterns(component: Any) -> Any:
    """The component with each regular expression as a string, without the name of its syntax."""
    if isinstance(component, list):
        return list(map(_plain_patterns, component))
    if not isinstance(component, dict):
        return component
    if isinstance(component.get("Regex"), dict):
        return {"Regex": component["Regex"]["pattern"]}
    if component.get("type") == "Split":
        component = {"behavior": "Isolated", "invert": False} | component
    return {key: _plain_patterns(value) for key, value in component.items()}


def _without_split(steps: list[Json], pattern: Json, behavior: str) -> tuple[list[Json], bool]:
    """The steps less the last one, if that is this split, and whether it was."""
    found = steps[-1:] == [{"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}]
    return steps[:-1] if found else steps, found


def _with_byte_level(steps: list[Json], *, prefix_space: bool) -> list[Json]:
    steps, words = _without_split(steps, {"Regex": _GPT2_WORDS}, "Isolated")
    if prefix_space and steps:  # `ByteLevel` would put a space before each of the pieces that those steps make.
        raise _inexpressible()
    return [*steps, {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": words}]


def _with_metaspace(steps: list[Json], spaces: Json) -> list[Json]:
    steps, split = _without_split(steps, {"String": spaces["replacement"]}, "MergedWithNext")
    mark = {
        "type": "Metaspace",
        "replacement": spaces["replacement"],
        "prepend_scheme": spaces["prepend"],
        "split": split,
    }
    any_space = spaces.get("whitespace_match") == "any_unicode"
    if steps or (any_space and not (split and spaces["prepend"] == "always")):
        raise _inexpressible()
    return [{"type": "WhitespaceSplit"}, mark] if any_space else [mark]


def _post_processor(processor: Json | None, added: list[Json], model: Json) -> Json | None:
    if processor is None:
        return None
    ids = model_ids(model) | {token["content"]: token["id"] for token in added}
    return template(processor["single"], processor["pair"], ids)


def template(single: list[Json], pair: list[Json], vocabulary: dict[str, int]) -> Json:
    """A post-processor from its items in the newer format. The older one names each group of ids."""
    spelled = {index: token for token, index in vocabulary.items()}
    groups = {}

    def piece(item: Json) -> Json:
        if "seq" in item:
            return {"Sequence": {"id": item["seq"], "type_id": item.get("type_id", 0)}}
        name = "".join(tokens := [spelled[index] for index in item["ids"]])
        groups[name] = {"id": name, "ids": item["ids"], "tokens": tokens}
        return {"SpecialToken": {"id": name, "type_id": item.get("type_id", 0)}}

    forms = {"single": list(map(piece, single)), "pair": list(map(piece, pair))}
    return {"type": "TemplateProcessing", **forms, "special_tokens": groups}
