"""Turnout trains GPT-style language models from YAML recipes. Every systems choice in a recipe is a plugin.

Importing this package does not import torch. What a plugin's components need is in `turnout.api`.
"""

from turnout.comparison import compare, compare_runs
from turnout.data import prepare
from turnout.errors import RunError, UserError
from turnout.inference.commands import Evaluation, evaluate, export, generate, load_model
from turnout.plugins.hooks import Component, hookimpl
from turnout.preflight import check
from turnout.runs.process import tune_process
from turnout.runs.report import Summary
from turnout.runs.train import train

__all__ = [
    "Component",
    "Evaluation",
    "RunError",
    "Summary",
    "UserError",
    "check",
    "compare",
    "compare_runs",
    "evaluate",
    "export",
    "generate",
    "hookimpl",
    "load_model",
    "prepare",
    "train",
    "tune_process",
]
