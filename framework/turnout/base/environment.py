"""What a process can tell about how it was started. This imports no torch."""

import os
from pathlib import Path

MEETING_PLACE = "TURNOUT_MEETING_PLACE"


def meeting_place() -> Path | None:
    """In a rank that Turnout's own launcher started, the folder that it shares with the others."""
    return Path(os.environ[MEETING_PLACE]) if MEETING_PLACE in os.environ else None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
