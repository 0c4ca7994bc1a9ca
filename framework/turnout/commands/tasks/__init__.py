"""Benchmarks of ability, through lm-evaluation-harness. That is an extra, and is imported only when tasks are run."""
