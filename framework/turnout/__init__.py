"""Turnout trains GPT-style language models from YAML recipes. Every systems choice in a recipe is a plugin.

Importing this package does not import torch. What a plugin's components need is in `turnout.api`.
"""

__lazy_modules__ = [
    "turnout.commands.check",
    "turnout.commands.compare",
    "turnout.commands.evaluate",
    "turnout.commands.export",
    "turnout.commands.generate",
    "turnout.commands.prepare",
    "turnout.commands.tasks.evaluation",
    "turnout.commands.train",
    "turnout.launch.process",
    "turnout.launch.reporter",
]

from turnout.base.errors import RunError, UserError
from turnout.commands.check import check
from turnout.commands.compare import compare, compare_runs
from turnout.commands.evaluate import Evaluation, evaluate
from turnout.commands.export import export
from turnout.commands.generate import generate, load_model
from turnout.commands.prepare import prepare
from turnout.commands.tasks.evaluation import TaskEvaluation, evaluate_tasks
from turnout.commands.train import train
from turnout.launch.process import tune_process
from turnout.launch.reporter import Summary
from turnout.registry.hooks import Component, hookimpl

__all__ = [
    "Component",
    "Evaluation",
    "RunError",
    "Summary",
    "TaskEvaluation",
    "UserError",
    "check",
    "compare",
    "compare_runs",
    "evaluate",
    "evaluate_tasks",
    "export",
    "generate",
    "hookimpl",
    "load_model",
    "prepare",
    "train",
    "tune_process",
]
