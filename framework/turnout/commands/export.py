"""`turnout export`"""

import warnings
from pathlib import Path
from typing import Any

from turnout.base.errors import UserError, suggestion
from turnout.base.hub import CONFIG
from turnout.base.storage import any_path
from turnout.checkpoints.blocks import choose_block
from turnout.checkpoints.format import Checkpoint
from turnout.checkpoints.huggingface.carried import settings
from turnout.checkpoints.huggingface.config import export_config
from turnout.checkpoints.huggingface.exporting import export_model
from turnout.checkpoints.huggingface.folder import filling
from turnout.checkpoints.huggingface.peft import export_adapter
from turnout.checkpoints.merging import merged
from turnout.checkpoints.pretrained import Pretrained, is_run, open_run, tokenizer_for
from turnout.commands.opening import base_keys, naming_plugins, refuse_others, registry_for, with_named_base
from turnout.contracts.precision import DTYPES
from turnout.data.chat.prompts import Prompter


def export(
    run: str | Path,
    folder: str | Path,
    *overrides: str,
    dtype: str = "fp32",
    tokenizer: str = "auto",
    architecture: str = "auto",
    adapter: bool = False,
) -> dict[str, Any]:
    """Write a run into a new or empty folder that Transformers loads, and return its `config.json`.

    An adapter is merged into the weights. With `adapter`, it is written alone, for PEFT, and its config is returned.
    The overrides that apply are `plugins=...`, for unpackaged plugins, and `model.init_from=...`, for a moved base.
    """
    run, folder = any_path(run), any_path(folder)
    stored = next((each for name, each in DTYPES.items() if name == dtype.lower()), None)
    if stored is None:
        raise UserError(f"There is no dtype '{dtype}'. {suggestion(dtype, DTYPES)}")
    registry = registry_for(overrides)
    with filling(folder) as draft:
        saved = with_named_base(open_run(run), overrides)
        refuse_others(overrides, ["plugins", *base_keys(saved.state)])
        if adapter:
            _check_has_adapter(saved)
        with naming_plugins(saved.state, overrides):
            model = Pretrained.of(saved) if adapter else merged(Pretrained.of(saved), registry)
            try:
                block = choose_block(model.block, registry)
            except UserError as error:
                raise UserError(
                    f"{run} was trained with the block {model.block['name']}, and until that is loaded no Transformers "
                    f"architecture is known to match it. {error}"
                ) from error
            described = export_config(model.shape, block, settings(model.carried, CONFIG), registry, architecture)
        if (chosen := tokenizer_for(model, tokenizer)) is None:
            warnings.warn(f"{run} records no tokenizer, so none is written. --tokenizer names one.", stacklevel=2)
        if adapter:
            return export_adapter(model, described, chosen, draft, stored, registry)
        tuned = chosen and chosen.chat_templates and saved.state.data.get("conversations")
        stops = Prompter(chosen).end_tokens if chosen and tuned else ()
        return export_model(model, described, chosen, draft, stored, stops)


def _check_has_adapter(saved: Checkpoint) -> None:
    adaptation, remedy = saved.state.adaptation, "Leave --adapter out to export the whole model."
    if adaptation is None:
        raise UserError(f"{saved.path} was trained without an adapter. {remedy}")
    if adaptation.base is None:
        raise UserError(f"{saved.path} started from random weights, so there is no model to load it onto. {remedy}")
    if is_run(any_path(base := adaptation.base.location)):
        warnings.warn(f"PEFT loads this adapter onto the model that `turnout export {base} DIR` writes.", stacklevel=3)
