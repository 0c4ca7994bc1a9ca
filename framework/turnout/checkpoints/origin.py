"""The model that a reference names: a run, or a Hugging Face model."""

from turnout.base.storage import local_path
from turnout.checkpoints.huggingface.importing import open_hugging_face
from turnout.checkpoints.pretrained import Pretrained, is_run, open_run


def open_pretrained(reference: str) -> Pretrained:
    """The model that `model.init_from` names."""
    path = local_path(reference)
    return Pretrained.of(open_run(path)) if is_run(path) else open_hugging_face(reference)
