"""What a process can tell about how it was started. This imports no torch."""

import json
import os
import sys
from pathlib import Path

MEETING_PLACE = "TURNOUT_MEETING_PLACE"
_CALLER = "TURNOUT_CALLER"


def meeting_place() -> Path | None:
    """In a rank that Turnout's own launcher started, the folder that it shares with the others."""
    return Path(os.environ[MEETING_PLACE]) if MEETING_PLACE in os.environ else None


def main_module() -> str | None:
    """The file or the importable name of the program's `__main__`. A notebook has neither.

    In a rank that Turnout's own launcher started, the program is the one that called the launcher.
    """
    if _CALLER in os.environ:
        main: str | None = json.loads(os.environ[_CALLER])["main"]
        return main
    module = sys.modules["__main__"]
    if (spec := getattr(module, "__spec__", None)) is not None:
        return str(spec.name)
    file = Path(getattr(module, "__file__", ""))
    return str(file.resolve()) if file.suffix == ".py" else None


def describe_caller() -> dict[str, str]:
    """The variable through which a rank finds what this program has defined or imported."""
    return {_CALLER: json.dumps({"main": main_module(), "path": [str(Path(entry).resolve()) for entry in sys.path]})}


def see_callers_modules() -> None:
    """In a rank, let imports also find what they find in the program that launched it. Nothing gets shadowed."""
    if _CALLER in os.environ:
        sys.path += [entry for entry in json.loads(os.environ[_CALLER])["path"] if entry not in sys.path]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
