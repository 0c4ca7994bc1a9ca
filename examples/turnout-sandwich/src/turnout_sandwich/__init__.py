"""The plugin's one hook. It imports no torch, so that listing plugins stays quick."""

from collections.abc import Iterable

from turnout import Component, hookimpl


@hookimpl
def turnout_block() -> Iterable[Component]:
    yield Component("sandwich", "A norm before and after each branch", "turnout_sandwich.block:Sandwich")
