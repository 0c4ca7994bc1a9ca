"""Conversations to token ids, with the offsets among those at which the loss turns on and off."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.base.errors import UserError
from turnout.contracts.conversation import Conversation
from turnout.contracts.source import Ids
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.chat.template import ChatTemplate, Rejected
from turnout.data.chat.turns import Turns

_BATCH_CHARACTERS = 2**20
_OVERHEAD = 64
"""What a row costs beside its text, in characters, so that a batch of empty rows is bounded too."""

_Rendered = tuple[str, list[int] | None]
"""Some text, and where in it the turns start and stop. Plain text has None."""


class Encoded(NamedTuple):
    """Some whole documents."""

    ids: Ids
    ends: NDArray[np.int64]
    label_edges: NDArray[np.int64]
    text_bytes: int


class ConversationEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self._turns = Turns(self._template, tokenizer)
        special = sorted((t for t in tokenizer.added_tokens if t.strip() and t in self._turns.sample), key=len)[::-1]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._special_ids = list(map(tokenizer.vocabulary().__getitem__, special))
        self._encode_piece = lru_cache(maxsize=64)(tokenizer.encode)

    def encode(self, rows: Iterable[Conversation | str]) -> Iterator[Encoded]:
        """The tokenizer works on one batch while the template renders the next."""
        with ThreadPoolExecutor(1) as worker:
            earlier = None
            for batch in self._rendered(rows):
                running = batch, worker.submit(self._tokenizer.encode_batch, [text for text, _ in batch])
                if earlier is not None:
                    yield self._labeled(earlier[0], *earlier[1].result())
                earlier = running
            if earlier is not None:
                yield self._labeled(earlier[0], *earlier[1].result())

    def _rendered(self, rows: Iterable[Conversation | str]) -> Iterator[list[_Rendered]]:
        batch: list[_Rendered] = []
        size = 0
        for row in rows:
            batch.append((row, None) if isinstance(row, str) else self._render(row))
            if (size := size + len(batch[-1][0]) + _OVERHEAD) >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _render(self, conversation: Conversation) -> _Rendered:
        try:
            text, edges = self._turns.find(self._template.fitted(conversation.messages), conversation.variables)
            if not text.isascii():
                text.encode()  # JSON can spell half of a surrogate pair.
        except (Rejected, UnicodeError) as error:
            reason = error if isinstance(error, Rejected) else "its text is not valid Unicode"
            raise UserError(f"{conversation.place}: {reason}. Mend or remove the row.") from error
        return text, edges

    def _labeled(self, batch: Sequence[_Rendered], ids: Ids, lengths: Sequence[int]) -> Encoded:
        tokenizer, bounds = self._tokenizer, list(accumulate(lengths, initial=0))
        special = np.flatnonzero(np.isin(ids, self._special_ids))
        firsts, places = special.searchsorted(bounds).tolist(), special.tolist()
        frame = tokenizer.start, () if tokenizer.end_of_document is None else (tokenizer.end_of_document,)
        start, end = (np.array(tokens, ids.dtype) for tokens in frame)
        pieces: list[Ids] = []
        ends, edges, total = [], [], 0
        for (text, turns), (first, stop), (a, b) in zip(batch, pairwise(bounds), pairwise(firsts), strict=True):
            own = ids[first:stop]
            if turns is None and len(own):
                own = np.concatenate([start, own, end])
                edges += [total, total + len(own)]
            elif turns:
                landmarks = [place - first for place in places[a:b]]
                edges += [total + max(1, edge) for edge in self._in_tokens(text, turns, own.tolist(), landmarks)]
            pieces.append(own)
            ends.append(total := total + len(own))
        text_bytes = sum(len(text) if text.isascii() else len(text.encode()) for text, _ in batch)
        return Encoded(np.concatenate(pieces), np.array(ends, np.int64), np.array(edges, np.int64), text_bytes)

    def _in_tokens(self, text: str, offsets: Sequence[int], ids: list[int], landmarks: list[int]) -> Iterator[int]:
        """How many tokens lie wholly before each offset in the text. `landmarks` are the places of special tokens.

        The tokens after a special token do not depend on what came before it, so only that stretch is encoded again.
        """
        found = [match.start() for match in self._special.finditer(text)]
        if len(found) != len(landmarks):
            found = landmarks = []
        count = 0
        for offset in offsets:
            nearest = bisect_left(found, offset) - 1
            character, token = (found[nearest], landmarks[nearest]) if nearest >= 0 else (0, 0)
            piece = self._encode_piece(text[character:offset])
            same = len(piece)
            if ids[token : token + same] != piece:
                there = ids[token : token + same]
                same = next((n for n, (a, b) in enumerate(zip(piece, there, strict=False)) if a != b), len(there))
            yield (count := max(count, token + same))
