"""Helpers for testing plugins, shipped so that their authors can use them."""
