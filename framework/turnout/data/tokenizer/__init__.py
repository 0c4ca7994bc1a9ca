"""Tokenizers: `bytes`, or any from Hugging Face. Both are saved in the files that Transformers reads."""

from turnout.data.tokenizer.byte import ByteTokenizer
from turnout.data.tokenizer.loading import load_tokenizer, read_tokenizer

__all__ = ["ByteTokenizer", "load_tokenizer", "read_tokenizer"]
