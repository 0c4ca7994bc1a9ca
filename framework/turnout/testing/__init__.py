"""The conformance kit: checks that a component keeps its kind's contract, and helpers for plugins' own tests."""

from turnout.testing.conformance import Finding, assert_conforms, check_component, load_component
from turnout.testing.fixtures import local_model, random_batch, relative_error, small_shape
from turnout.testing.ranks import run_ranks

__all__ = [
    "Finding",
    "assert_conforms",
    "check_component",
    "load_component",
    "local_model",
    "random_batch",
    "relative_error",
    "run_ranks",
    "small_shape",
]
