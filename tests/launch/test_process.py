"""The allocator's settings, seen as page faults."""

import platform
import subprocess
import sys

import pytest

PROBE = """
import resource, turnout
from turnout.launch.process import tuned_meanwhile

def reuses():
    b"x" * 2**27
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**27
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 32)

reuses()
with tuned_meanwhile():
    reuses()
reuses()
turnout.tune_process()
with tuned_meanwhile():
    pass
reuses()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_freed_memory_is_reused_only_while_the_process_is_tuned():
    assert subprocess.check_output([sys.executable, "-c", PROBE], text=True).split() == ["False", "True"] * 2
