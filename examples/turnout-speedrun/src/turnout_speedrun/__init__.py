"""The plugin's one hook. It imports no torch, so that listing plugins stays quick."""

from collections.abc import Iterable

from turnout import Component, hookimpl


@hookimpl
def turnout_block() -> Iterable[Component]:
    yield Component("speedrun", "Ideas from the modded-nanogpt speedrun", "turnout_speedrun.block:Speedrun")
