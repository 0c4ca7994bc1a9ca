"""Most of a short command's time goes into importing torch."""

import gc
from importlib import import_module


def import_torch() -> None:
    """Its objects live for good, so the garbage collector need not look at them: now, later, or at the exit."""
    gc.disable()
    try:
        import_module("torch")
        gc.freeze()
    finally:
        gc.enable()
