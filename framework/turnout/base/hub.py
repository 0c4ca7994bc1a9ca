"""The files of a Hugging Face model, in a folder or on the Hub. Only JSON and safetensors are ever opened."""

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.errors"]

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

from turnout.base.errors import UserError
from turnout.base.storage import reading

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

_HUB_NAME = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
_MAX_JSON_BYTES = 2**25


class Repository:
    """A folder, or `name` or `name@revision` on the Hub, from which each file is fetched when it is asked for."""

    def __init__(self, reference: str) -> None:
        self.reference, self._folder = reference, Path(reference)
        self._name = self._revision = None
        if self._folder.is_file():
            raise UserError(f"{reference} is a file. Give the folder of a run or of a Hugging Face model.")
        if not self._folder.is_dir():
            # `runs/exmaple` has the form of a name too. It is a slip, and not one to send to the Hub.
            match = _HUB_NAME.fullmatch(reference)
            if match is None or ("/" in match["name"] and self._folder.parent.is_dir()):
                raise UserError(f"There is no run or model at {reference}. Check the path.")
            self._name, self._revision = match["name"], match["revision"]

    def find(self, file: str) -> Path | None:
        """A file's path on this machine, or None if the model has no such file."""
        if self._name is None:
            return self._folder / file if (self._folder / file).is_file() else None
        try:
            path = Path(hf_hub_download(self._name, file, revision=self._revision))
        except Exception as error:  # Which HTTP library's errors come through depends on the version.
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                return None
            if isinstance(error, LocalEntryNotFoundError) and self._folder.is_dir():
                # Offline the cache is all there is, and a mirror may refuse a file that it lacks rather than say so.
                return None
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"'{self.reference}' is not a folder, and its {file} cannot be had from the Hugging Face Hub "
                f"({reason}). Check the path or the name; for a gated model, run `hf auth login`."
            ) from error
        # A snapshot is named for its commit. All further files come from that one, even if the branch moves.
        self._folder, self._revision = path.parent, path.parent.name
        return path

    def read_json(self, file: str) -> dict[str, Any] | None:
        """The object in a JSON file, if the model has that file."""
        if (path := self.find(file)) is None:
            return None
        try:
            with reading(path), path.open("rb") as opened:
                content = json.loads(opened.read(_MAX_JSON_BYTES))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error}). Copy or download it again.") from error
        if not isinstance(content, dict):
            raise UserError(f"{path} is not a JSON object. Copy or download it again.")
        return content

    def weight_files(self) -> list[Path]:
        """The one safetensors file, or all the shards."""
        if (single := self.find(WEIGHTS)) is not None:
            return [single]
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
        return [path for path in paths.values() if path is not None]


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
