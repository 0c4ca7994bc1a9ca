"""Any data that a recipe can name, to a prepared folder that the user names."""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from turnout.base.errors import UserError
from turnout.base.remote import RemotePath
from turnout.base.storage import any_path, reading, staged
from turnout.contracts.source import DataSource, Documents
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.cache import content_hash, hash_of, lock
from turnout.data.chat.adoption import with_chat_template
from turnout.data.claims import claimant
from turnout.data.compressed import suffixes
from turnout.data.files import list_files
from turnout.data.prepared import MANIFEST, UNFINISHED, Manifest, open_prepared, read_manifest
from turnout.data.stream_documents import stream_documents
from turnout.data.text_cache import identity_of
from turnout.data.tokenizer import load_tokenizer
from turnout.data.writing import write_prepared
from turnout.registry.discovery import Registry


def prepare_folder(
    paths: Sequence[str | Path],
    out: str | Path,
    reference: str,
    start_token: bool,
    chat_template: str | None,
    options: Mapping[str, Any],
) -> Manifest:
    """`options` are those of the sources, and `source` if one is named. Each applies to the inputs that use it."""
    folder = any_path(out)
    if not paths:
        raise UserError("There is nothing to prepare. Name a file, a folder or a glob.")
    registry = Registry.installed()
    sources = [_source(any_path(path), folder, options, registry) for path in paths]
    tokenizer = _one_tokenizer(sources, reference, start_token)
    inputs = _inputs(sources, tokenizer, options)
    if tokenizer is None and not all(documents.tokenized for documents in inputs):
        tokenizer = load_tokenizer("bytes")
    if chat_template is not None:
        tokenizer = with_chat_template(tokenizer or load_tokenizer("bytes"), chat_template)
    with lock(folder), reading(folder):
        if (folder / MANIFEST).exists():
            manifest = read_manifest(folder)
            same = (
                _identity_1(inputs, options, tokenizer)
                if manifest.version == 1
                else identity_of(inputs, (documents.identity() for documents in inputs), tokenizer)
            )
            if manifest.inputs != same:
                raise UserError(f"{folder} holds other text or another tokenizer. Delete it, or choose another folder.")
            open_prepared(folder)
            return manifest
        if folder.exists() and not (folder / UNFINISHED).exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another.")
        # The inputs are hashed while they are tokenized. An interruption waits for one file's hash at most.
        hashing = ThreadPoolExecutor(1)
        try:
            hashed = hashing.map(lambda documents: documents.identity(), inputs)
            with staged(folder, [MANIFEST]) if isinstance(folder, RemotePath) else nullcontext(folder) as target:
                return write_prepared(target, inputs, tokenizer, lambda: identity_of(inputs, hashed, tokenizer))
        finally:
            hashing.shutdown(wait=False, cancel_futures=True)


def _source(path: Path, out: Path, options: Mapping[str, Any], registry: Registry) -> DataSource:
    """The source for one input. The output may lie inside an input folder, and is no part of it."""
    own = out.resolve()
    if not (files := [file for file in list_files(path) if file.parent.resolve() != own]):
        raise UserError(f"{out} holds the input itself. Choose another folder to write.")
    named = options.get("source")
    kind = registry.find("source", named).load() if named else claimant(path, files, options, registry)
    given = {key: value for key, value in options.items() if key in kind.model_fields}
    try:
        source: DataSource = kind.model_validate({**given, "path": path})
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"--{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}.") from error
    # As it was typed, which is how messages should name it.
    return source.model_copy(update={"path": path})


def _one_tokenizer(sources: Sequence[DataSource], reference: str, start_token: bool) -> Tokenizer | None:
    named = [] if reference.lower() == "auto" else [load_tokenizer(reference)]
    recorded = [found for source in sources if (found := source.recorded_tokenizer())]
    known = [*recorded, *named]
    for one, other in pairwise(known):
        if one.fingerprint != other.fingerprint:
            raise UserError(f"The ids of the tokenizers '{one.name}' and '{other.name}' differ. Use one throughout.")
    if not known:
        return None
    tokenizer = known[0] if start_token else known[0].with_start(False)
    if any(other.start != tokenizer.start for other in recorded):
        raise UserError("Only some of these documents would have a start token. Prepare them all from their text.")
    return tokenizer


def _inputs(sources: Sequence[DataSource], tokenizer: Tokenizer | None, options: Mapping[str, Any]) -> list[Documents]:
    """Each file once, in the order given."""
    inputs: dict[object, Documents] = {}
    used = {"source", "split"} if all("split" in type(source).model_fields for source in sources) else {"source"}
    for source in sources:
        if (raw := source.documents()) is not None:
            found: dict[object, Documents] = {documents.path.resolve(): documents for documents in raw.inputs}
            notes = raw.notes
        else:
            stream = source.open(tokenizer)
            if stream.label_edges is not None:
                raise UserError(f"{stream.name} holds prepared conversations. Copy it, or prepare their files again.")
            whole = tuple(file.resolve() for file in stream.files) or stream.name
            found = {(whole, number): part for number, part in enumerate(stream_documents(stream, source))}
            notes = stream.notes
        for note in notes:
            warnings.warn(note.removeprefix("Warning: "), stacklevel=4)
        inputs |= {key: documents for key, documents in found.items() if key not in inputs}
    used.update(option for documents in inputs.values() for option in documents.options)
    if unused := sorted(options.keys() - used):
        first = next(iter(inputs.values())).path
        raise UserError(f"--{unused[0]} does not apply to {first}. Leave it out, or set --format.")
    return list(inputs.values())


def _identity_1(inputs: Sequence[Documents], options: Mapping[str, Any], tokenizer: Tokenizer | None) -> str | None:
    """The hash of these inputs as a folder of version 1 has it, so that preparing it again leaves it as it is."""
    contents = [(content_hash(documents.path), suffixes(documents.path)) for documents in inputs]
    form = options.get("field", "text"), options.get("encoding", "utf-8")
    return hash_of(1, contents, *form, tokenizer.definition, tokenizer.end_of_document) if tokenizer else None
