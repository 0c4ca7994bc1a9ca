"""The part of the public API that data sources use. None of it imports torch."""

from turnout.base.progress import progress
from turnout.base.storage import reading, signature
from turnout.contracts.source import Claim, DataSource, Documents, Ids, Part, RawData, TokenStream
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.cache import cached_file, content_hash
from turnout.data.compressed import decompressed
from turnout.data.documents import RowDocuments, TextFormat
from turnout.data.file_source import FileSource
from turnout.data.files import is_side_file, list_files
from turnout.data.formats import Guess, guess_by_signature
from turnout.data.prepared import MANIFEST, UNFINISHED, open_prepared
from turnout.data.rows import Choose, Rows
from turnout.data.splits import refuse_mixed_splits
from turnout.data.streams import Concatenation, MappedFile, TokenFile, release_pages
from turnout.data.text_cache import cached_documents, cached_text
from turnout.data.text_source import find_documents
from turnout.data.tokenizer import load_tokenizer

__all__ = [
    "MANIFEST",
    "UNFINISHED",
    "Choose",
    "Claim",
    "Concatenation",
    "DataSource",
    "Documents",
    "FileSource",
    "Guess",
    "Ids",
    "MappedFile",
    "Part",
    "RawData",
    "RowDocuments",
    "Rows",
    "TextFormat",
    "TokenFile",
    "TokenStream",
    "Tokenizer",
    "cached_documents",
    "cached_file",
    "cached_text",
    "content_hash",
    "decompressed",
    "find_documents",
    "guess_by_signature",
    "is_side_file",
    "list_files",
    "load_tokenizer",
    "open_prepared",
    "progress",
    "reading",
    "refuse_mixed_splits",
    "release_pages",
    "signature",
]
