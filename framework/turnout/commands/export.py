"""`turnout export`"""

import warnings
from pathlib import Path
from typing import Any

from turnout.base.errors import UserError, suggestion
from turnout.base.hub import CONFIG
from turnout.base.storage import local_path
from turnout.checkpoints.blocks import choose_block
from turnout.checkpoints.huggingface.carried import settings
from turnout.checkpoints.huggingface.config import export_config
from turnout.checkpoints.huggingface.exporting import export_model
from turnout.checkpoints.huggingface.folder import filling
from turnout.checkpoints.merging import merged
from turnout.checkpoints.pretrained import Pretrained, open_run, tokenizer_for
from turnout.commands.opening import base_keys, naming_plugins, refuse_others, registry_for, with_named_base
from turnout.contracts.precision import DTYPES


def export(
    run: str | Path,
    folder: str | Path,
    *overrides: str,
    dtype: str = "fp32",
    tokenizer: str = "auto",
    architecture: str = "auto",
) -> dict[str, Any]:
    """Write a run into a new or empty folder that Transformers loads, and return its `config.json`.

    The one override that applies is `plugins=...`, for an unpackaged block or architecture.
    """
    run, folder = local_path(run), local_path(folder)
    stored = next((each for name, each in DTYPES.items() if name == dtype.lower()), None)
    if stored is None:
        raise UserError(f"There is no dtype '{dtype}'. {suggestion(dtype, DTYPES)}")
    registry = registry_for(overrides)
    with filling(folder) as draft:
        saved = with_named_base(open_run(run), overrides)
        refuse_others(overrides, ["plugins", *base_keys(saved.state)])
        with naming_plugins(saved.state, overrides):
            model = merged(Pretrained.of(saved), registry)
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
        return export_model(model, described, chosen, draft, stored)
