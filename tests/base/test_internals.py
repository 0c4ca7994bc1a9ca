import re
from pathlib import Path

import pytest
import torch

from turnout.base import internals

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", internals.NAMES)
def test_this_version_of_pytorch_has_each_private_name(name):
    if "cuda" in internals.NAMES[name] and not torch.backends.cuda.is_built():
        pytest.skip("only CUDA builds have it")
    assert getattr(internals, name) is not None


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_each_kind_of_hook_is_seen(kind):
    module = torch.nn.Identity()
    assert not internals.has_hooks(module)
    getattr(module, f"register_{kind}")(print)
    assert internals.has_hooks(module)


def test_no_other_module_uses_a_private_name():
    sources = [path for root in ("framework", "plugins") for path in (ROOT / root).rglob("*.py")]
    private = re.compile(r"(?<![\w\"])(torch|dist|aten|nn)(\.\w+)*\._[A-Za-z]")
    assert [path.name for path in sources if private.search(path.read_text(encoding="utf-8"))] == ["internals.py"]
