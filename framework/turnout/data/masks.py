"""Which tokens mark the boundaries that document masks need, and whether the data has any."""

from collections.abc import Iterator, Sequence

from turnout.contracts.tokenizer import Tokenizer
from turnout.data.span import Markers, Span
from turnout.recipe.recipe import Recipe

_SEARCHED_TOKENS = 2**26
_STEP_TOKENS = 2**18


def find_markers(recipe: Recipe, tokenizer: Tokenizer | None, vocab_size: int) -> Markers:
    settings = recipe.settings.data
    start, end = settings.start_of_document, settings.end_of_document
    if start == "auto":
        start = None if tokenizer is None else next(iter(tokenizer.start), tokenizer.start_id)
    if end is None and tokenizer is not None:
        end = tokenizer.end_of_document
    for key, marker in (("data.start_of_document", start), ("data.end_of_document", end)):
        if marker is not None and marker >= vocab_size:
            raise recipe.error(key, f"the id {marker} is outside the vocabulary of {vocab_size:,}.")
    if start is None or start != end:
        return Markers(start, end)
    # One token serves as both, as in GPT-2. It belongs to the document after it only where documents begin with it.
    leads = settings.start_of_document != "auto" or (tokenizer is not None and bool(tokenizer.start))
    return Markers(start, None) if leads else Markers(None, end)


def check_boundaries(recipe: Recipe, train: Sequence[Span], validation: Sequence[Span]) -> Iterator[str]:
    """Refuse masks that would do nothing. A run that has turned the start token off is only warned."""
    for span in (*train, *validation):
        if span.markers == (None, None) and span.stream.document_ends is None:
            raise recipe.error(
                "data.mask_documents",
                f"nothing says where the documents of {span.stream.name} end. Set data.end_of_document to the id "
                "that ends one, data.start_of_document to the id that begins one, or data.tokenizer to a tokenizer "
                "that has such a token.",
            )
    whole = [span for span in train if not _has_boundary(span)]
    unmarked = [span for span in whole if span.stream.document_ends is None]
    if unmarked:
        start, end = unmarked[0].markers or (None, None)
        sought = [
            f"the {name} token ({marker})" for name, marker in (("start", start), ("end", end)) if marker is not None
        ]
        problem = (
            f"masks would do nothing, as {unmarked[0].stream.name} does not have {' or '.join(sought)} between "
            "documents. Set data.end_of_document or data.start_of_document to the id that it has there."
        )
    elif train and len(whole) == len(train):
        problem = (
            f"masks would do nothing, as {whole[0].stream.name} is one document. Give each document a file or a row "
            "of its own, or set data.end_of_document to the id that ends one."
        )
    else:
        return
    if recipe.settings.data.start_of_document is not None:
        raise recipe.error("data.mask_documents", problem)
    yield f"Warning: data.mask_documents: {problem}"


def _has_boundary(span: Span) -> bool:
    assert span.markers is not None
    if span.packed or ((ends := span.stream.document_ends) is not None and ends[0] < span.stop):
        return True
    stop = min(span.stop, _SEARCHED_TOKENS)
    for first in range(0, stop, _STEP_TOKENS):
        ids = span.stream.read(first, min(first + _STEP_TOKENS + 1, stop))
        if span.markers.begins(ids[None]).any():
            return True
    return False
