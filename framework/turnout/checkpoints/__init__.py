"""Weights to and from storage: Turnout's own checkpoints, and Hugging Face folders."""
