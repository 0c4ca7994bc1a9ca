"""The model that a reference names: a run, or a Hugging Face model."""

from pathlib import Path

from turnout.checkpoints.huggingface.importing import open_hugging_face
from turnout.checkpoints.pretrained import Pretrained, is_run, open_run


def open_pretrained(reference: str) -> Pretrained:
    """The model that `model.init_from` names."""
    return Pretrained.of(open_run(Path(reference))) if is_run(Path(reference)) else open_hugging_face(reference)
