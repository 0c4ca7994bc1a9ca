"""The one tokenizer of a run."""

from collections.abc import Sequence

from turnout.base.errors import UserError
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.sources import Entry, blame
from turnout.data.tokenizer import load_tokenizer
from turnout.recipe.recipe import Recipe


def agreed_tokenizer(recipe: Recipe, entries: Sequence[Entry], of_model: Tokenizer | None) -> Tokenizer | None:
    """The tokenizer that the model, the recipe and the data name, if any does. They must all name the same."""
    named = [] if of_model is None else [("the model has", of_model)]
    if (reference := recipe.settings.data.tokenizer).lower() != "auto":
        try:
            named.append(("data.tokenizer is", load_tokenizer(reference)))
        except UserError as error:
            raise recipe.error("data.tokenizer", str(error)) from error
    for entry in entries:
        with blame(entry.node, entry.key):
            if (recorded := entry.source.recorded_tokenizer()) is not None:
                named.append((f"{entry.key} ({entry.node.origin.label}) was prepared with", recorded))
    if not named:
        return None
    (first_subject, first), *others = named
    for subject, other in others:
        if other is not first and other.fingerprint != first.fingerprint:
            raise recipe.error(
                "data.tokenizer",
                f"{first_subject} the tokenizer '{first.name}' ({first.vocab_size:,} ids), but {subject} "
                f"'{other.name}' ({other.vocab_size:,} ids), and their ids differ. Use one tokenizer throughout: "
                "leave data.tokenizer at auto, or prepare the data again.",
            )
    wanted = recipe.settings.data.start_token
    return first if wanted == "auto" else first.with_start(wanted)
