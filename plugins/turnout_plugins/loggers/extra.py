"""What the loggers share."""

from importlib.util import find_spec
from typing import ClassVar

from turnout.api import LoggerBuilder, UserError


class NeedsExtra(LoggerBuilder):
    """A logger whose library comes with the extra of the same name."""

    library: ClassVar[str]

    def check(self) -> None:
        if find_spec(self.library) is None:
            raise UserError(
                f"logger: the package {self.library} is not installed. It comes with Turnout's extra "
                f"'{self.library}': in Turnout's folder, run pip install \".[{self.library}]\"."
            )
