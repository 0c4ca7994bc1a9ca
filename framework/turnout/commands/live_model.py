"""A copy of a model that is still training, as `load_model` would give it from a checkpoint of that step."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from turnout.checkpoints.adaptation import Base
from turnout.checkpoints.format import State
from turnout.checkpoints.pretrained import Pretrained
from turnout.commands.language_model import LanguageModel
from turnout.commands.opening import Opened
from turnout.contracts.weight import Weight
from turnout.recipe.data_settings import DataSettings
from turnout.recipe.settings import ModelSettings
from turnout.training.plan import Plan


def live_model(plan: Plan, state: State, load: Callable[[Sequence[Weight]], None]) -> LanguageModel:
    carried = plan.origin.carried if plan.origin else {}
    source = Base(
        location=str(plan.recipe.settings.run_dir), fingerprint=state.run_id, vocab_size=plan.shape.vocab_size
    )
    model = Pretrained(plan.shape, plan.data.tokenizer, state.run_id, source, lambda names: None, load)
    model = replace(model, carried=carried, adaptation=state.adaptation)
    # The shape and the tokenizer are settled. Left in the recipe, their keys would read as a user's changes to them.
    settings = plan.recipe.settings.model_copy(update={"model": ModelSettings(), "data": DataSettings()})
    return LanguageModel(Opened(model, state, replace(plan.recipe, settings=settings), plan.device, plan.shape))
