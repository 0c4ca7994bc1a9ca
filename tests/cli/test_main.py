import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.commands import TURNOUT, losses, turnout


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["plugins"]])
def test_help_and_the_listing_import_nothing_heavy(arguments):
    imports = turnout(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "turnout.cli" in modules
    assert not modules & {"torch", "numpy", "matplotlib"}


def test_a_mistake_exits_with_2_and_one_line():
    result = turnout("train", "quickstart", "optimizer.weigth_decay=0", status=2)
    place = "override 'optimizer.weigth_decay=0': optimizer.weigth_decay"
    assert result.stderr == f"Error: {place}: unknown key. Did you mean 'weight_decay'?\n"


def test_show_gives_each_options_type_default_and_meaning():
    output = turnout("plugins", "show", "mixin", "FP16").stdout
    assert "hysteresis: integer = 2\n      Overflows before the scale backs off." in output


def test_a_pipe_gets_plain_lines_and_one_process_never_imports_the_compiler(recipe):
    result = turnout("train", recipe, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert not re.search("[\x1b\r]", result.stdout)
    for topic in ("precision", "mixin", "block", "loss", "kernels", "mesh", "partitioner", "optimizer", "schedule"):
        assert re.search(rf"^{topic} +\w", result.stdout, re.MULTILINE)
    assert re.search(r"step 8/8  loss \d\.\d+  [\d,]+ tokens/s  0:00:00 left", result.stdout)
    assert not re.search(r"\| +(torch\._dynamo|sympy)$", result.stderr, re.MULTILINE)


def test_a_terminal_gets_a_bar_and_a_folders_name_stays_text(recipe):
    ours, theirs = pty.openpty()
    command = [*TURNOUT, "train", recipe, "train.steps=100000", "run_dir=a[red]x"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(command, stdout=theirs, cwd=recipe.parent, env=environment) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while b"left\r\r" not in screen.replace(b"\r\n", b"\n") and (chunk := os.read(ours, 65536)):
                screen += chunk
        process.kill()
    os.close(ours)
    assert re.search("step +[0-9]+/100000 .*━.*loss .*tokens/s .* left", screen.decode(errors="replace"))
    assert b"[red]x" in screen


def test_a_run_outlives_the_reader_of_its_output(recipe):
    with subprocess.Popen([sys.executable, "-m", "turnout", "train", recipe], stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert (process.returncode, len(losses(recipe.parent / "run"))) == (0, 8)
