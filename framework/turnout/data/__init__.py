"""From files to batches: tokenizers, prepared corpora, mixing and loading."""
