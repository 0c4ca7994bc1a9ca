"""The files of a Hugging Face model, in a folder or on the Hub. Nothing that can run code is opened."""

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.errors"]

import hashlib
import io
import json
import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

from turnout.base.errors import UserError
from turnout.base.locations import cache_folder
from turnout.base.locks import exclusive
from turnout.base.redaction import redact
from turnout.base.remote import RemotePath
from turnout.base.storage import any_path, reading, replacing, signature

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

_HUB_NAME = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
_MAX_SETTINGS_BYTES = 2**28


class Repository:
    """A folder, or `name` or `name@revision` on the Hub, from which each file is fetched when it is asked for."""

    def __init__(self, reference: str) -> None:
        self.reference, self._folder = redact(reference), any_path(reference)
        if isinstance(self._folder, RemotePath):
            self._folder = self._folder.listed()
        self._name = self._revision = None
        self._pinned = False
        if self._folder.is_file():
            raise UserError(f"{reference} is a file. Give the folder of a run or of a Hugging Face model.")
        if not self._folder.is_dir():
            # `runs/exmaple` has the form of a name too. It is a slip, and not one to send to the Hub.
            match = _HUB_NAME.fullmatch(reference)
            if match is None or ("/" in match["name"] and self._folder.parent.is_dir()):
                raise UserError(f"There is no run or model at {reference}. Check the path.")
            self._name, self._revision = match["name"], match["revision"]

    @property
    def location(self) -> str:
        """A reference to just these files, from any working folder, once one of them has been found."""
        return str(self._folder.resolve()) if self._name is None else f"{self._name}@{self._revision}"

    def find(self, file: str) -> Path | None:
        """A file's path on this machine, or None if the model has no such file."""
        if self._name is None:
            return self._folder / file if (self._folder / file).is_file() else None
        if self._pinned and (cached := try_to_load_from_cache(self._name, file, revision=self._revision)) is not None:
            return Path(cached) if isinstance(cached, str) else None  # The cache also records what a commit lacks.
        try:
            # The library retries a server's errors, rate limits and lost connections, with growing pauses.
            path = Path(hf_hub_download(self._name, file, revision=self._revision))
        except Exception as error:  # Which HTTP library's errors come through depends on the version.
            if self._lacks(error):
                return None
            cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
            reason = str(cause).strip().partition("\n")[0]
            remedy = "Check the path or the name; for a gated model, run `hf auth login`."
            if self._pinned:
                remedy = "Try again later, or set HF_HUB_OFFLINE=1 if the cache holds all of the model's files."
            raise UserError(
                f"'{self.reference}' is not a folder, and its {file} is not available from the Hugging Face Hub "
                f"({reason}). {remedy}"
            ) from error
        # A snapshot is named for its commit. All further files come from that one, even if the branch moves.
        self._folder, self._revision, self._pinned = path.parent, path.parent.name, True
        return path

    def _lacks(self, error: Exception) -> bool:
        """Whether an error says that the model has no such file. Any other leaves unknown what the file would say."""
        if not isinstance(error, LocalEntryNotFoundError):
            return isinstance(error, EntryNotFoundError)
        # A mirror's 404 comes without the Hub's own error code. In offline mode, the cache is all that there is.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        return self._pinned and (status == 404 or constants.HF_HUB_OFFLINE)

    def glob(self, pattern: str) -> list[str]:
        """The names of a folder's files that match. A model on the Hub is not searched."""
        found = self._folder.glob(pattern) if self._name is None else ()
        return sorted(path.relative_to(self._folder).as_posix() for path in found)

    def read_bytes(self, file: str) -> bytes | None:
        """A file's content, if the model has that file."""
        if (path := self.find(file)) is None:
            return None
        with reading(path):
            if path.stat().st_size > _MAX_SETTINGS_BYTES:
                raise UserError(f"{path} is too large to be a tokenizer or a model's settings. Check the path.")
            return path.read_bytes()

    def read_text(self, file: str) -> str | None:
        """A file's text, if the model has that file."""
        try:
            content = self.read_bytes(file)
            return None if content is None else io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
        except UnicodeError as error:
            raise UserError(f"{self.find(file)} is not UTF-8 text. Copy or download it again.") from error

    def read_json(self, file: str) -> dict[str, Any] | None:
        """The object in a JSON file, if the model has that file."""
        if (text := self.read_text(file)) is None:
            return None
        path = self.find(file)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error}). Copy or download it again.") from error
        if not isinstance(content, dict):
            raise UserError(f"{path} is not a JSON object. Copy or download it again.")
        return content

    def weight_files(self) -> list[Path]:
        """The one safetensors file, or all the shards."""
        if (single := self.find(WEIGHTS)) is not None:
            return [_on_disk(single)]
        if (index := self.read_json(INDEX)) is None:
            raise UserError(
                f"{self.reference} has no {WEIGHTS}{' that can be downloaded now' if self._name else ''}. "
                "Turnout reads no pickled weights, such as pytorch_model.bin, because loading them can run code. "
                "Transformers' save_pretrained converts them."
            )
        shards = index.get("weight_map")
        names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        if not names or any(Path(name).name != name for name in names):
            raise UserError(f"The weight_map in {self.reference}'s {INDEX} must name files that lie beside it.")
        paths = {name: self.find(name) for name in names}
        if missing := [name for name, path in paths.items() if path is None]:
            raise UserError(f"{self.reference} lacks {missing[0]}, which its {INDEX} lists. Copy or download it again.")
        return [_on_disk(path) for path in paths.values() if path is not None]


def _on_disk(path: Path) -> Path:
    """Weights in a bucket are downloaded once, as those on the Hub are."""
    if not isinstance(path, RemotePath):
        return path
    copy = cache_folder("models") / hashlib.sha256(repr((str(path), signature(path))).encode()).hexdigest()[:32]
    with exclusive(cache_folder("locks") / copy.name, math.inf), reading(path):
        if not copy.exists():
            with replacing(copy) as draft, draft.open("wb") as out, path.open("rb") as file:
                shutil.copyfileobj(file, out, 2**24)
    return copy


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """A safetensors file, mapped so that only the slices taken are read."""
    try:
        with reading(path), safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). Download it again; a git clone needs `git lfs pull`."
        ) from error
