"""The built-in blocks. They have the same parameters, and differ only in how they compute."""
