"""From a recipe's `model` section, and the model that it may start from, to one checked shape."""

from dataclasses import replace
from typing import Any

from turnout.base.arithmetic import divisors
from turnout.contracts.shape import ModelShape
from turnout.recipe.recipe import Recipe

_ALWAYS_FROM_THE_RECIPE = ("seq_len", "dropout", "init_std")
FREE_IN_A_BRANCH = (
    "seq_len",
    "max_positions",
    "dropout",
    "window",
    "rope_theta",
    "rope_scaling",
    "rope_fraction",
    "rope_layers",
)


def model_sizes(recipe: Recipe, imported: ModelShape | None) -> dict[str, Any]:
    """The fields of a `ModelShape`. `vocab_size` is None where only the data can tell."""
    settings, parent = recipe.settings.model, recipe.settings.branch_from
    sizes = settings.model_dump(mode="json", exclude={"init_from"})
    if imported is not None:
        given = {key: sizes[key] for key in settings.model_fields_set - {"init_from"} if sizes[key] != "auto"}
        sizes = imported.to_dict() | {"dropout": settings.dropout}
        free = FREE_IN_A_BRANCH if parent else _ALWAYS_FROM_THE_RECIPE
        for key, value in given.items():
            if key not in free and replace(imported, **{key: value}) != imported:
                raise recipe.error(
                    f"model.{key}",
                    f"the recipe says {value}, but {parent or settings.init_from} has {sizes[key]}. Leave the key out.",
                )
        if parent:
            sizes["max_positions"] = max(imported.max_positions, given.get("seq_len", 0))
        sizes |= given
    automatic = {
        "n_kv_heads": sizes["n_heads"],
        "head_dim": sizes["d_model"] // sizes["n_heads"],
        "qkv_bias": None,
        "d_mlp": 4 * sizes["d_model"],
        "max_positions": sizes["seq_len"],
        "vocab_size": None,
    }
    _check_heads(recipe, sizes)
    sizes |= {key: value for key, value in automatic.items() if sizes[key] == "auto"}
    _check_positions(recipe, sizes)
    return sizes


def _check_heads(recipe: Recipe, sizes: dict[str, Any]) -> None:
    for part, whole in (("n_heads", "d_model"), ("n_kv_heads", "n_heads")):
        free = sizes[part] == "auto" or (whole == "d_model" and sizes["head_dim"] != "auto")
        if not free and sizes[whole] % sizes[part]:
            nearest = sorted(sorted(divisors(sizes[whole]), key=lambda n: abs(n - sizes[part]))[:3])
            raise recipe.error(
                f"model.{part}",
                f"{sizes[part]} does not divide model.{whole}, {sizes[whole]}. "
                f"The nearest that do: {', '.join(map(str, nearest))}.",
            )


def _check_positions(recipe: Recipe, sizes: dict[str, Any]) -> None:
    if sizes["positions"] == "rope":
        if (head_dim := sizes["head_dim"]) % 2:
            raise recipe.error(
                "model.positions", f"rope rotates pairs of features, so a head's size must be even, not {head_dim}."
            )
        if (rotated := int(head_dim * sizes["rope_fraction"])) % 2 or not rotated:
            raise recipe.error(
                "model.rope_fraction",
                f"rope rotates pairs of features, and this gives {rotated} of a head's {head_dim}.",
            )
    if sizes["positions"] == "learned" and sizes["seq_len"] > sizes["max_positions"]:
        raise recipe.error(
            "model.seq_len",
            f"{sizes['seq_len']} is more than the model's {sizes['max_positions']} learned positions "
            "(model.max_positions). Shorten it.",
        )
