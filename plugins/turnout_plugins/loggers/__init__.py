"""The built-in loggers. Each needs a library that is an extra, and imports it only when a run starts."""
