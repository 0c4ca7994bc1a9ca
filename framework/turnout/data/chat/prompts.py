"""A conversation as the prompt for its next answer."""

from collections.abc import Sequence
from typing import Any

from turnout.base.errors import UserError
from turnout.contracts.conversation import Message
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.chat.rows import as_messages
from turnout.data.chat.template import ChatTemplate
from turnout.data.chat.turns import Turns


class Prompter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._template = ChatTemplate(tokenizer)
        end = Turns(self._template, tokenizer).end_token
        self.end_tokens = [] if end is None else [tokenizer.vocabulary()[end]]
        """The id with which the model ends its answer, if the template has one."""

    def prompt(self, said: str | Sequence[Message], **variables: Any) -> str:
        """A string is one message of the user's."""
        try:
            messages = as_messages([{"role": "user", "content": said}] if isinstance(said, str) else said)
            if not messages:
                raise ValueError("it has no messages")
            return self._template.render(self._template.fitted(messages), variables, prompt=True)
        except ValueError as error:
            raise UserError(f"The conversation cannot be answered: {error}.") from error
