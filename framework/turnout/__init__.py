"""Turnout trains GPT-style language models from YAML recipes. Every systems choice in a recipe is a plugin.

Importing this package does not import torch. What a plugin's components need is in `turnout.api`.
"""

from turnout.errors import RunError, UserError
from turnout.plugins.hooks import Component, hookimpl
from turnout.runs.process import tune_process
from turnout.runs.report import Summary
from turnout.runs.train import train

__all__ = ["Component", "RunError", "Summary", "UserError", "hookimpl", "train", "tune_process"]
