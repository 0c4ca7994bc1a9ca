"""Open all that a recipe reads, and check it before training starts."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, compress
from typing import Any

from turnout.base.errors import UserError
from turnout.base.hardware import World
from turnout.contracts.partitioner import Partitioner, Sampling
from turnout.contracts.source import TokenStream
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.agreement import agreed_tokenizer, check_template
from turnout.data.cache import hash_of
from turnout.data.likeness import Likeness
from turnout.data.masks import check_boundaries, find_markers
from turnout.data.mixture import Mixture, turns
from turnout.data.overlap import find_overlap
from turnout.data.packing import PackedSpan
from turnout.data.pieces import Pieces, opening_with
from turnout.data.places import Bookmark, Reading
from turnout.data.record import Findings, WholeHash
from turnout.data.sources import Entry, blame, find_entries, named_sets
from turnout.data.span import MAX_SCANNED_TOKENS, Span, Survey, glance, survey
from turnout.recipe.recipe import Recipe

_MAX_VOCABULARY = 2**24
_SMALL_REMOTE_TOKENS = 2**18


@dataclass(frozen=True)
class Data:
    """A run's training and validation data. Sample ids run through the training sources one after another."""

    recipe: Recipe
    train: Sequence[Span]
    weights: Sequence[float]
    validation: Sequence[Span]
    seq_len: int
    vocab_size: int
    tokenizer: Tokenizer | None
    fingerprint: str
    """Of the training tokens, their weights and the part held out, wherever and however they are stored."""
    notes: list[str]
    """For the run's header."""
    validation_fingerprint: str | None = None
    """Of the validation tokens."""
    held_out: Sequence[Span] = ()
    """The validation data, without any source that is also named for training on purpose."""
    findings: Findings = field(default_factory=Findings)
    validation_sets: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each name, which of `validation` have it."""
    start: Bookmark = field(default_factory=Bookmark)
    """Where a branch's parent left off."""
    likeness: Likeness = field(default_factory=Likeness)
    pieces: Pieces = field(default_factory=Pieces)

    @property
    def samples(self) -> int:
        """In one pass over every training source."""
        return sum(span.samples for span in self.train)

    @property
    def tokens(self) -> int:
        return sum(span.stop - span.start for span in self.train)

    @property
    def validation_tokens(self) -> int:
        """Those that have a loss, which is all but the first of each source."""
        return sum(span.labels for span in self.validation)

    @property
    def packed(self) -> bool:
        """Whether some samples are rows of conversations, in which many tokens have no label."""
        return any(span.packed for span in (*self.train, *self.validation))

    @property
    def masked(self) -> bool:
        """Whether attention stops at the start of a document, in some samples at least."""
        return self.recipe.settings.data.mask_documents or self.packed

    @cached_property
    def last_position(self) -> int | None:
        """How many positions of the run's order are read, if `train.epochs` decides that."""
        if (epochs := self.recipe.settings.train.epochs) is None:
            return None
        earlier = sum(round(read * span.samples) for read, span in zip(self.reading.read, self.train, strict=True))
        return self.start.samples + math.ceil(Fraction(str(epochs)) * self.samples) - earlier

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps about this data, as JSON values."""
        return {
            "train": self.fingerprint,
            "val": self.validation_fingerprint,
            **self.findings.record(),
            **self.likeness.record(),
        } | ({"conversations": True} if any(span.packed for span in self.train) else {})

    def is_as_recorded(self, record: Mapping[str, Any], split: str) -> bool:
        """Whether `train` or `val` has the tokens that a checkpoint's record shows, wherever either copy lies."""
        return self.likeness.matches(
            record, split, self.fingerprint if split == "train" else self.validation_fingerprint
        )

    def partitioner(self, ranks: World, state: dict[str, Any]) -> Mixture:
        """The recipe's partitioner on this data, for these data ranks. `state` is empty in a new run."""
        settings, build = self.recipe.settings, self.recipe.partitioner.options.build

        def shuffle(number: int, samples: int) -> Partitioner:
            # Sources of one size would otherwise be shuffled alike.
            seed = (settings.seed + (number << 40)) % 2**63
            return build(Sampling(samples, settings.train.global_batch, seed, settings.data.shuffle), ranks, state)

        return self.reading.partitioner(shuffle)

    @property
    def reading(self) -> Reading:
        return Reading(self.train, self.weights, self.recipe.settings.train.global_batch, self.start)


def open_data(
    recipe: Recipe, *, seq_len: int, model_tokenizer: Tokenizer | None = None, vocab_size: int | None = None
) -> Data:
    """A recipe's data. `vocab_size` is the recipe's or the imported model's, if either gives one."""
    if not recipe.settings.data.train:
        raise recipe.error("data.train", "name the data to train on, such as data.train=corpus.txt.")
    return _open(recipe, seq_len, model_tokenizer, vocab_size, training=True)


def open_validation(
    recipe: Recipe, *, seq_len: int, model_tokenizer: Tokenizer | None = None, vocab_size: int | None = None
) -> Data:
    """The validation data alone. The training data is needed only where `val_fraction` holds out a part of it."""
    settings = recipe.settings.data
    if not (settings.val or (settings.val_fraction and settings.train)):
        raise recipe.error("data.val", "there is no validation data. Name some, such as data.val=held_out.txt.")
    return _open(recipe, seq_len, model_tokenizer, vocab_size, training=False)


def _open(recipe: Recipe, seq_len: int, of_model: Tokenizer | None, vocab_size: int | None, *, training: bool) -> Data:
    settings = recipe.settings.data
    listed = find_entries(recipe, "train") if training or settings.val_fraction else []
    held_out = find_entries(recipe, "val")
    entries = [*listed, *held_out]
    with opening_with(pieces := Pieces(None if settings.cache_limit == "auto" else settings.cache_limit)):
        named = agreed_tokenizer(recipe, entries, of_model)
        streams = [entry.open(named) for entry in entries]
    pieces.size = 0  # Until the loader knows what it will read.
    tokenizer = named or next((stream.tokenizer for stream in streams if stream.tokenizer), None)
    if tokenizer and not named and not listed and vocab_size not in (None, tokenizer.vocab_size):
        raise recipe.error("data.val", "the model has no tokenizer to read this text with. Set data.tokenizer.")
    if training or vocab_size is None:  # A trained model can score any text that has no id beyond its rows.
        vocab_size = _given_vocabulary(recipe, tokenizer, vocab_size)
    notes = [note for stream in streams for note in stream.notes]

    # Where text alone chose the tokenizer, token files beside it must fit that one, or they were made by another.
    bound = tokenizer.vocab_size if tokenizer and not named else vocab_size or _MAX_VOCABULARY
    groups = (listed, streams[: len(listed)]), (held_out, streams[len(listed) :])
    surveys = [found for group in groups for found in _survey(*group, bound, searching=vocab_size is None)]
    if vocab_size is None:
        bound = vocab_size = _vocabulary_of(recipe, surveys)
        notes.append(f"No tokenizer is named, so the vocabulary is the data's largest id plus one: {vocab_size:,}.")

    markers = find_markers(recipe, tokenizer, vocab_size)
    train, validation = [], {}
    for entry, stream in zip(entries, streams, strict=True):
        extent = stream, 0, stream.length, seq_len, bound, markers if settings.mask_documents else None
        whole = Span(*extent) if stream.label_edges is None else PackedSpan(*extent, settings.loss_on == "all")
        cut = 0 if entry in held_out else whole.tail(settings.val_fraction or 0)
        with blame(entry.node, entry.key):
            check_template(tokenizer, stream)
            if training and entry in listed:
                train.append(_long_enough(replace(whole, stop=cut)))
            if settings.val_fraction or entry in held_out:
                validation[entry] = _scorable(replace(whole, start=cut))
    if settings.mask_documents:
        notes += check_boundaries(recipe, train, list(validation.values()))
    notes += [note for span in (*train, *validation.values()) for note in span.notes()]
    unseen = _held_out(recipe, train, validation, notes)
    weights = [entry.settings.weight or span.samples for entry, span in zip(listed, train, strict=False)]

    def fingerprints(found: Sequence[Survey]) -> dict[str, str | None]:
        scored = [
            (found[entries.index(entry)].digest, span.start, *span.labeling) for entry, span in validation.items()
        ]
        return {"train": _fingerprint(train, found, weights), "val": hash_of(scored)[:16] if scored else None}

    exact = fingerprints(surveys)
    glanced = [
        found if found.glanced else glance(stream, bound) for stream, found in zip(streams, surveys, strict=True)
    ]
    return Data(
        recipe,
        train,
        weights,
        list(validation.values()),
        seq_len,
        vocab_size,
        tokenizer,
        fingerprint=str(exact["train"]),
        notes=notes,
        validation_fingerprint=exact["val"],
        likeness=Likeness(fingerprints(glanced), list(compress(streams, (found.glanced for found in surveys)))),
        pieces=pieces,
        held_out=unseen,
        findings=Findings(train, _whole_hashes(entries, streams, surveys)),
        validation_sets=named_sets(list(validation)),
    )


def _held_out(recipe: Recipe, train: Sequence[Span], validation: dict[Entry, Span], notes: list[str]) -> list[Span]:
    """The validation data that must not be trained on, which is all but a source that is named for both."""
    trained = [(source.path or source.source, source.model_extra) for source in recipe.settings.data.train]
    held_out = []
    for entry, span in validation.items():
        source = entry.settings
        if entry.key == "data.val" and (source.path or source.source, source.model_extra) in trained:
            notes.append(
                f"Warning: {span.stream.name} is in both data.train and data.val, so its loss will be too good."
            )
        else:
            held_out.append(span)
    if (pair := find_overlap(train, held_out)) is None:
        return held_out
    one, other = (stretch.name for stretch in pair)
    overlap = f"{one} is also" if one == other else f"{one} has the same tokens as {other}, which is"
    if recipe.settings.data.val_fraction:
        problem = f"{overlap} in the part that is held out. Remove the overlap from data.train, or use data.val."
        raise recipe.error("data.val_fraction", f"the training data in {problem}")
    problem = f"{overlap} in data.val. Take it out of one, so that they do not overlap."
    raise recipe.error("data.val", f"the training data in {problem}")


def _whole_hashes(
    entries: Sequence[Entry], streams: Sequence[TokenStream], surveys: Sequence[Survey]
) -> dict[str, WholeHash]:
    """For the streams whose fingerprint covers only samples, by their place in the recipe."""
    hashes, places = {}, Counter[str]()
    for entry, stream, found in zip(entries, streams, surveys, strict=True):
        if stream.files and not (found.complete or found.glanced or stream.digest):
            hashes[f"{entry.key}.{places[entry.key]}"] = WholeHash(stream, found.digest)
        places[entry.key] += 1
    return hashes


def _survey(entries: Sequence[Entry], streams: Sequence[TokenStream], bound: int, *, searching: bool) -> list[Survey]:
    """Read the shortest streams in full, as many as the limit allows, and parts of the rest.

    A remote one is read in full only if it is small, or if the run is `searching` for the largest id.
    """
    shortest = sorted(range(len(streams)), key=lambda index: streams[index].length)
    totals = dict(zip(shortest, accumulate(streams[index].length for index in shortest), strict=True))
    surveys = []
    for index, entry in enumerate(entries):
        with blame(entry.node, entry.key):
            stream, complete = streams[index], totals[index] <= MAX_SCANNED_TOKENS
            if stream.remote and not (complete and (searching or stream.length <= _SMALL_REMOTE_TOKENS)):
                surveys.append(glance(stream, bound))
            else:
                surveys.append(survey(stream, bound, complete=complete))
    return surveys


def _given_vocabulary(recipe: Recipe, tokenizer: Tokenizer | None, vocab_size: int | None) -> int | None:
    if tokenizer and vocab_size and vocab_size < tokenizer.vocab_size:
        raise recipe.error(
            "model.vocab_size",
            f"a vocabulary of {vocab_size:,} is too small for the {tokenizer.vocab_size:,} token ids of the tokenizer "
            f"'{tokenizer.name}'. Raise it, or leave it at auto.",
        )
    return vocab_size or (tokenizer.vocab_size if tokenizer else None)


def _vocabulary_of(recipe: Recipe, surveys: Sequence[Survey]) -> int:
    largest = max(found.largest_id for found in surveys)
    if not all(found.complete for found in surveys):
        raise recipe.error(
            "model.vocab_size",
            f"the data names no tokenizer, and is too large to search for its largest id (it has {largest:,} at "
            "least). Set model.vocab_size or data.tokenizer.",
        )
    return largest + 1


def _long_enough(span: Span) -> Span:
    if span.packed and span.samples < 1:
        raise (
            _no_labels(span, "train")
            if span.stop
            else UserError(
                f"{span.stream.name} has no conversation left to train on. Give more, or lower data.val_fraction."
            )
        )
    if span.samples < 1:
        raise UserError(
            f"{span.stream.name} has {span.stop:,} tokens to train on, and one sample needs {span.seq_len + 1:,}. "
            "Give more data, or lower model.seq_len."
        )
    return span


def _no_labels(span: Span, purpose: str) -> UserError:
    return UserError(
        f"{span.stream.name} has no token to {purpose} on: no conversation has a turn of the assistant in its first "
        f"{span.seq_len:,} tokens. Check the roles, raise model.seq_len, or set data.loss_on=all."
    )


def _scorable(span: Span) -> Span:
    if span.packed and span.labels < 1:
        raise _no_labels(span, "validate")
    if span.labels < 1:
        raise UserError(
            f"{span.stream.name} gives {span.stop - span.start} token(s) to validate on, and a loss needs 2. "
            "Give more data, or raise data.val_fraction."
        )
    return span


def _fingerprint(train: Sequence[Span], surveys: Sequence[Survey], weights: Sequence[float]) -> str:
    digest = hashlib.sha256(" ".join(map(str, turns(weights))).encode())
    for span, found in zip(train, surveys, strict=False):
        digest.update(f" {found.digest} {span.stop}".encode())
        digest.update("".join(span.labeling).encode())
        if span.markers is not None:
            start, end = span.markers
            digest.update((f" {end}" if start is None else f" {start} {end}").encode())
            # An index beside token files repeats what their end token says, so it may come and go.
            if (end is None or span.stream.digest) and (ends := span.stream.document_ends) is not None:
                digest.update(ends[:: len(ends) // 2**16 + 1].tobytes())
    return digest.hexdigest()[:16]
