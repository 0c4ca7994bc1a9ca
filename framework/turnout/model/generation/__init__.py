"""Sampling tokens from a model: the key-value cache, decoding, and the choice of each token."""
