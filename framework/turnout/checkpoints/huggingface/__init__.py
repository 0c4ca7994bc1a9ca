"""Models to and from Hugging Face's format. Nothing here imports Transformers."""
