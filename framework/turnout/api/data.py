"""The part of the public API that data sources use."""

from turnout.base.progress import progress
from turnout.base.storage import reading
from turnout.contracts.source import Claim, DataSource, Ids, TokenStream
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.cache import cached_file
from turnout.data.compressed import decompressed
from turnout.data.documents import TextFormat
from turnout.data.files import list_files, refuse_mixed_splits
from turnout.data.preparation import cached_text
from turnout.data.prepared import MANIFEST, UNFINISHED, open_prepared
from turnout.data.streams import Concatenation, MappedFile, TokenFile
from turnout.data.tokenizer import load_tokenizer

__all__ = [
    "MANIFEST",
    "UNFINISHED",
    "Claim",
    "Concatenation",
    "DataSource",
    "Ids",
    "MappedFile",
    "TextFormat",
    "TokenFile",
    "TokenStream",
    "Tokenizer",
    "cached_file",
    "cached_text",
    "decompressed",
    "list_files",
    "load_tokenizer",
    "open_prepared",
    "progress",
    "reading",
    "refuse_mixed_splits",
]
