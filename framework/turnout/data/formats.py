"""What a file holds, going by its name and by its first bytes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from turnout.base.errors import UserError
from turnout.data.compressed import suffixes

Format = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow"]

_BY_SUFFIX: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".json": "json",
    ".jsonl": "jsonl",
    ".jsonlines": "jsonl",
    ".ndjson": "jsonl",
    ".jl": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
}


@dataclass(frozen=True)
class Guess:
    """What a file looks like, and what to do about one that was taken for something else."""

    description: str
    remedy: str
    format: Format | None = None

    def refusal(self, path: Path, expected: str) -> UserError:
        return UserError(f"{path} looks like {self.description}, not {expected}. {self.remedy}")


def _rows(description: str, format: Format) -> Guess:
    return Guess(description, f"Read it with {{path: ..., source: text, format: {format}}}.", format)


def _compressed(tool: str, suffix: str) -> Guess:
    return Guess(f"a {tool} file", f"Decompress it, or, if it holds text, end its name in {suffix}.")


_SAVE_AS_NPY = "If it holds token ids, save them with numpy.save, as .npy."
_NOT_DATA = "Leave it out, or save its text as .txt."
_SIGNATURES = {
    rb"PAR1[\x15\x00]": _rows("a Parquet file", "parquet"),
    rb"ARROW1\x00\x00|\xff\xff\xff\xff...\x00[\x04-\x20]\x00\x00\x00": _rows("an Arrow file", "arrow"),
    rb"\x93NUMPY": Guess("a .npy file", "Read it with {path: ..., source: npy}."),
    rb"MMIDIDX\x00\x00": Guess("the index of a Megatron data set", "Name the .bin file beside it."),
    rb"LITPKDS": Guess("a lit-gpt chunk", "Read it with {path: ..., source: bin}."),
    rb"version https://git-lfs": Guess("a Git LFS pointer", "Fetch the file itself with `git lfs pull`."),
    rb"\x1f\x8b\x08[\x00-\x1f]": _compressed("gzip", ".gz"),
    rb"\x28\xb5\x2f\xfd": _compressed("zstd", ".zst"),
    rb"BZh[1-9]1AY&SY": _compressed("bzip2", ".bz2"),
    rb"\xfd7zXZ\x00": _compressed("xz", ".xz"),
    rb"\x04\x22\x4d\x18": Guess("an LZ4 file", "Decompress it."),
    rb"PK\x03\x04": Guess("a zip archive, as .npz, .pt and .xlsx files are", f"Unpack it. {_SAVE_AS_NPY}"),
    rb".{257}ustar": Guess("a tar archive", "Unpack it."),
    rb"\x80[\x04\x05]\x95.{4}\x00{4}|\x80[\x02\x03](\]q\x00|\}q\x00|cnumpy)": Guess("a pickle", _SAVE_AS_NPY),
    rb"\x89HDF\r\n": Guess("an HDF5 file", _SAVE_AS_NPY),
    rb'.{4}\x00{4}\{"[ -~]{8}': Guess("a safetensors file", _SAVE_AS_NPY),
    rb"GGUF[\x01-\x09]\x00\x00\x00": Guess("a GGUF model", "Leave it out."),
    rb"SQLite format 3\x00": Guess("an SQLite database", "Export its text as JSON Lines or CSV."),
    rb"%PDF-\d": Guess("a PDF", _NOT_DATA),
    rb"\x89PNG\r\n|\xff\xd8\xff.{3}(JFIF|Exif)": Guess("an image", "Leave it out."),
}
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEADER = re.compile(r'(?=[^\n]*[,;\t])("?[\w.]*"?[,;\t])*"?(text|input_ids)"?([,;\t]"?[\w.]*"?)*\r?\n')
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_OR_PROSE = "Set `format: {}` beside its path (or --format), or `format: text` to train on it as it is."


def format_by_name(path: Path) -> Format | None:
    """What the suffix says, before any that gives a compression or numbers a part, as in `data.jsonl.1.gz`."""
    suffix, compression = suffixes(path)
    if suffix[1:].isdigit():
        suffix = suffixes(Path(Path(path.stem).stem if compression else path.stem))[0]
    return _BY_SUFFIX.get(suffix)


def guess_by_signature(head: bytes) -> Guess | None:
    """The kind of file that starts with these bytes, among those that are found where data is kept."""
    return next((guess for signature, guess in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def guess_rows(head: str) -> Guess | None:
    """The rows that some text starts with, if it is not prose."""
    if match := _JSON.match(head):
        return Guess("a JSON array" if match[1] else "JSON Lines", _OR_PROSE.format("json"), "json")
    return Guess("a table with a header", _OR_PROSE.format("csv"), "csv") if _HEADER.match(head) else None


def is_binary(head: str) -> bool:
    """Token ids and UTF-16 can be valid UTF-8, but no text is this full of control characters."""
    return len(_CONTROL.findall(head)) > max(len(head) // 16, 1)
