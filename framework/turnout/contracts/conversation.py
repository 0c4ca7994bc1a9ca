"""A conversation, as a data source gives it and a chat template takes it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Message = Mapping[str, Any]
"""JSON values: a `role`, and a `content` that is text or a list of text parts. `weight: 0` keeps it out of the loss."""


class Conversation(NamedTuple):
    messages: Sequence[Message]
    variables: Mapping[str, Any]
    """What else the template is given, such as `tools`."""
    place: str
    """Where it is stored, for error messages."""
