"""Check that what a saved run is validated on is still the data that it held out, or else data that it never saw."""

from dataclasses import replace
from typing import Any

from turnout.data.corpus import Data, open_data
from turnout.data.overlap import overlap_with
from turnout.data.record import trained_stretches
from turnout.recipe.recipe import Recipe

_CUT_AND_MASKS = ("val_fraction", "mask_documents", "end_of_document", "start_of_document")


def with_data_settings(recipe: Recipe, **changes: Any) -> Recipe:
    settings = recipe.settings
    return replace(recipe, settings=settings.model_copy(update={"data": settings.data.model_copy(update=changes)}))


def check_tail(data: Data, recorded: dict[str, Any], seq_len: int, record: dict[str, Any]) -> None:
    """For `data.val_fraction`. `recorded` is the run's `data` section, and `seq_len` the length that it trained at."""
    recipe, held = data.recipe, recorded["val_fraction"] or 0
    if (asked := recipe.settings.data.val_fraction or 0) > held:
        raise recipe.error(
            "data.val_fraction",
            f"the run held out {held:g} of its data, so the last {asked:g} has tokens that it trained on. "
            + (f"Ask for {held:g} or less, or name" if held else "Name")
            + " other data with data.val.",
        )
    as_trained = with_data_settings(
        recipe, **{key: recorded.get(key) for key in _CUT_AND_MASKS}, loss_on=recorded.get("loss_on", "assistant")
    )
    trained = open_data(as_trained, seq_len=seq_len, model_tokenizer=data.tokenizer, vocab_size=data.vocab_size)
    if not trained.is_as_recorded(record, "train") or trained.findings.changed(record, "data.train"):
        names = ", ".join(span.stream.name for span in trained.train)
        raise recipe.error(
            "data.train",
            f"the content of {names} has changed since the run, so its end is not what was held out. "
            "Give the original with data.train, or name other data with data.val.",
        )


def check_unchanged(data: Data, record: dict[str, Any]) -> None:
    """For the `data.val` that the run itself names. A checkpoint of format 1 does not know its content."""
    if (record.get("val") is not None and not data.is_as_recorded(record, "val")) or data.findings.changed(
        record, "data.val"
    ):
        names = ", ".join(span.stream.name for span in data.validation)
        raise data.recipe.error(
            "data.val",
            f"the content of {names} has changed since the run validated on it, so the losses would not compare. "
            "Restore it, or give the new data another path and name that with data.val.",
        )


def check_unseen(data: Data, record: dict[str, Any]) -> None:
    """For any `data.val`. The training data need not be at hand."""
    if pair := overlap_with(trained_stretches(record), data.held_out):
        raise data.recipe.error(
            "data.val",
            f"the run trained on the tokens of {pair[1].name}, so their loss is no validation loss. Leave that "
            "file out. To score the training data on purpose, give data.val exactly as the run gave data.train.",
        )
