"""The built-in mesh."""
