"""The one tokenizer of a run."""

from collections.abc import Sequence

from turnout.base.errors import UserError
from turnout.contracts.source import TokenStream
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.chat.adoption import with_chat_template
from turnout.data.sources import Entry, blame
from turnout.data.tokenizer import load_tokenizer
from turnout.recipe.recipe import Recipe

_Prepared = Sequence[tuple[str, Tokenizer]]
"""Sources that record their tokenizer, each as a message names it."""


def agreed_tokenizer(recipe: Recipe, entries: Sequence[Entry], of_model: Tokenizer | None) -> Tokenizer | None:
    """The tokenizer that the recipe names, or else the model's, or else the data's. The others must agree with it."""
    try:
        tokenizer = choose_tokenizer(of_model, recipe.settings.data.tokenizer)
    except UserError as error:
        raise recipe.error("data.tokenizer", str(error)) from error
    prepared = []
    for entry in entries:
        with blame(entry.node, entry.key):
            if (recorded := entry.source.recorded_tokenizer()) is not None:
                prepared.append((f"{entry.key} ({entry.node.origin.label})", recorded))
    if tokenizer is None and not prepared and recipe.settings.data.chat_template is None:
        return None
    tokenizer = _for_chat(recipe, tokenizer or (prepared[0][1] if prepared else load_tokenizer("bytes")))
    for source, recorded in prepared:
        _check_prepared(recipe, tokenizer, source, recorded)
    return _with_agreed_start(recipe, tokenizer, prepared)


def choose_tokenizer(of_model: Tokenizer | None, reference: str) -> Tokenizer | None:
    """The tokenizer that the user names, or for `auto` the model's. It must keep the ids that the model has learned.

    Added tokens may come and go, as they do between a base model and its chat variant.
    """
    if reference.lower() == "auto":
        return of_model
    named = load_tokenizer(reference)
    if of_model is None:
        return named
    if not _keeps_ids(named, of_model, may_lack=of_model.added_tokens):
        raise UserError(
            f"The tokenizer {_describe(named)} is named, but the model has {_describe(of_model)}, and their ids "
            "differ. Leave it out, or name one that only adds tokens to the model's."
        )
    return named if of_model.start == of_model.own_start else named.with_start(False)


def check_template(tokenizer: Tokenizer | None, stream: TokenStream) -> None:
    """Conversations must have been rendered as the model will be prompted."""
    made_by = stream.tokenizer
    if stream.label_edges is not None and tokenizer and made_by and made_by.chat_templates != tokenizer.chat_templates:
        raise UserError(
            f"{stream.name} was prepared with another chat template than the run has. Set data.chat_template to that "
            "folder, or prepare the conversations again."
        )


def _for_chat(recipe: Recipe, tokenizer: Tokenizer) -> Tokenizer:
    settings = recipe.settings.data
    if settings.chat_template is not None:
        try:
            tokenizer = with_chat_template(tokenizer, settings.chat_template)
        except UserError as error:
            raise recipe.error("data.chat_template", str(error)) from error
    return tokenizer if settings.chat_date == "auto" else tokenizer.replaced(chat_date=settings.chat_date)


def _keeps_ids(tokenizer: Tokenizer, earlier: Tokenizer, may_lack: frozenset[str] = frozenset()) -> bool:
    if tokenizer is earlier or tokenizer.fingerprint == earlier.fingerprint:
        return True
    ids = tokenizer.vocabulary()
    return all(
        ids[token] == index if token in ids else token in may_lack for token, index in earlier.vocabulary().items()
    )


def _check_prepared(recipe: Recipe, tokenizer: Tokenizer, source: str, recorded: Tokenizer) -> None:
    ends = tokenizer.end_of_document, recorded.end_of_document
    if not _keeps_ids(tokenizer, recorded):
        problem = "their ids differ"
    elif None not in ends and ends[0] != ends[1]:
        problem = f"they end documents with different tokens, {ends[0]} and {ends[1]}"
    else:
        return
    raise recipe.error(
        "data.tokenizer",
        f"the run has the tokenizer {_describe(tokenizer)}, but {source} was prepared with {_describe(recorded)}, and "
        f"{problem}. Use one tokenizer throughout: set data.tokenizer to the data's, or prepare the data again.",
    )


def _with_agreed_start(recipe: Recipe, tokenizer: Tokenizer, prepared: _Prepared) -> Tokenizer:
    """The start token on or off, as the recipe says, or else as the prepared data has it."""
    if (wanted := recipe.settings.data.start_token) != "auto":
        tokenizer = tokenizer.with_start(wanted)
    elif prepared:
        tokenizer = tokenizer.with_start(bool(prepared[0][1].start))
    for source, recorded in prepared:
        if recorded.start != tokenizer.start:
            raise recipe.error(
                "data.start_token",
                f"the run's documents begin with {_describe_start(tokenizer)}, but those of {source} begin with "
                f"{_describe_start(recorded)}. Prepare all the data alike, and leave data.start_token at auto.",
            )
    return tokenizer


def _describe(tokenizer: Tokenizer) -> str:
    return f"'{tokenizer.name}' ({tokenizer.vocab_size:,} ids)"


def _describe_start(tokenizer: Tokenizer) -> str:
    return f"the start token {tokenizer.decode(tokenizer.start)}" if tokenizer.start else "no start token"
