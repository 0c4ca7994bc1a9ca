"""Checks of a data source, on the data that its options name."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from turnout.contracts.source import DataSource, TokenStream
from turnout.testing.fixtures import expect
from turnout.testing.lab import Lab

_SPAN = 4096
"""The tokens that are read at each end of the stream."""


def reads_at_any_offset(source: DataSource, lab: Lab) -> None:
    """Each offset has one token: in any range and window, from any thread, and when the data is opened again."""
    stream = _open(source)
    span = min(_SPAN, stream.length)
    for first in (0, stream.length - span):
        whole = stream.read(first, first + span)
        expect(
            isinstance(whole, np.ndarray) and whole.shape == (span,) and whole.dtype.kind in "iu",
            f"read({first}, {first + span}) must give a NumPy array of {span} integers. Count `length` and offsets in "
            "tokens, not bytes, and leave `stop` out.",
        )
        whole, width = whole.copy(), min(33, span)
        starts = first + np.random.default_rng(0).integers(span - width + 1, size=200)
        wanted = whole[starts[:, None] - first + np.arange(width)]

        def read(start: int, width: int = width) -> np.ndarray:
            return stream.read(start, start + width)

        expect(
            np.array_equal([read(start) for start in starts.tolist()], wanted),
            "Short reads disagree with a long one. Start each at `start`, and return memory that no later read reuses.",
        )
        expect(np.array_equal(stream.windows(starts, width), wanted), "`windows` disagrees with `read`.")
        with ThreadPoolExecutor(8) as threads:
            expect(
                np.array_equal(list(threads.map(read, starts.tolist())), wanted),
                "Reads from several threads disturb each other. Use a memory map or os.pread, and no shared position.",
            )
        expect(
            np.array_equal(_open(source).read(first, first + span), whole),
            "Opened again it has other tokens, so ranks and resumes would disagree. Sort its files, and never shuffle.",
        )


def marks_documents_in_order(source: DataSource, lab: Lab) -> None:
    """Any document ends rise, and lie within the stream."""
    stream = _open(source)
    if (ends := stream.document_ends) is not None:
        expect(
            (np.diff(ends, prepend=0) >= 0).all() and (ends <= stream.length).all(),
            "document_ends must hold the offset after each document, counted from the start of the whole stream.",
        )


def _open(source: DataSource) -> TokenStream:
    stream = source.open(source.recorded_tokenizer())
    expect(stream.length > 0, f"{stream.name} has no tokens to check.")
    return stream


CHECKS = (reads_at_any_offset, marks_documents_in_order)
