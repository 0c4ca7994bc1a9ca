"""What the fork server imports, once, for all the commands and ranks that the tests start.

A library that reads the environment as it is imported, such as huggingface_hub, does not belong here.
"""

import atexit
import gc
import importlib

from turnout.registry.discovery import Registry

MODULES = [
    *("numpy.ctypeslib", "numpy.ma", "pydantic.dataclasses", "pytest", "torch.distributed.launcher"),
    *("torch._dynamo.backends.debugging", "torch._inductor.compile_fx"),
    *("turnout.cli", "turnout.commands.train", "turnout.launch.display", "turnout.launch.rank", "turnout.testing"),
    *("turnout_plugins.kernels.cpu.launches", "turnout_plugins.kernels.native", "turnout_plugins.mesh.distributed"),
    "tests.support.forked",
]

for name in MODULES:
    importlib.import_module(name)
for offer in Registry.installed().offers:
    if offer.plugin == "turnout" and offer.kind not in ("logger", "kernels"):
        offer.load()

# A collection in a child would write to every object, and so copy the server's memory page by page.
gc.freeze()
atexit.register(gc.unfreeze)
