import signal

import pytest
from hypothesis import settings

from tests.support.commands import write_recipe

# Property tests draw the same examples every time, and no test depends on how fast the machine is.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# A suite that is started in the background ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def recipe(tmp_path):
    """A recipe for a few steps of a very small model. Its run folder is `run`, beside it."""
    return write_recipe(tmp_path)
