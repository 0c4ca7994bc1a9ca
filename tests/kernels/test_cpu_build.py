"""Building the CPU kernels, and doing without them."""

import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
import yaml

from tests.support.commands import losses, turnout
from turnout.api import Unavailable
from turnout_plugins.kernels.cpu import build
from turnout_plugins.kernels.cpu.library import Library

BUILD = [sys.executable, "-c", "from turnout_plugins.kernels.cpu import build; print(build.built(()))"]


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a shell script the compiler, with an empty cache. The paths have spaces and accents."""
    folder = tmp_path / "mon café"
    folder.mkdir()
    monkeypatch.setenv("TURNOUT_CACHE", str(folder / "the cache"))
    monkeypatch.setenv("CXX", str(folder / "my compiler"))

    def write(script):
        (folder / "my compiler").write_text(f"#!/bin/sh\ncd {shlex.quote(str(folder))}\n{script}\n")
        (folder / "my compiler").chmod(0o755)
        return folder

    return write


WRITES_ITS_OUTPUT = 'for last; do :; done; echo "$last" >> outputs; echo built > "$last"'


def test_without_a_compiler_training_goes_on_and_says_why(recipe, tmp_path):
    environment = {"PATH": str(tmp_path), "CXX": "", "TURNOUT_CACHE": str(tmp_path / "cache")}
    result = turnout("train", recipe, env=environment)
    assert "no C++ compiler was found" in " ".join(result.stdout.split())
    assert yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())["block"]["kernels"] == "reference"

    turnout("train", recipe, f"run_dir={tmp_path / 'native'}", "block.kernels=native", "loss.kernels=native")
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "native"), rel=1e-5)

    result = turnout(
        "train", recipe, f"run_dir={tmp_path / 'other'}", "block.kernels=native", env=environment, status=2
    )
    assert "no C++ compiler was found" in " ".join(result.stderr.split()) and "Traceback" not in result.stderr


def test_a_failed_build_keeps_the_compilers_messages(compiler):
    folder = compiler("echo unknown type name >&2; exit 1")
    with pytest.raises(Unavailable, match="messages are in"):
        build.built(())
    assert "unknown type name" in next(folder.rglob("*.log")).read_text()
    assert not list(folder.rglob("*.so"))


def test_a_library_that_will_not_load_is_reported_and_built_again_next_time(compiler):
    folder = compiler(WRITES_ITS_OUTPUT)
    with pytest.raises(Unavailable, match="could not be built or loaded"):
        Library(())
    assert not list(folder.rglob("*.so"))


def test_the_cache_tells_instruction_sets_and_sources_apart(compiler, tmp_path, monkeypatch):
    compiler(WRITES_ITS_OUTPUT)
    source = tmp_path / "csrc/cpu/kernel.cpp"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(build, "shipped", lambda name: tmp_path / name)
    libraries = set()
    for text in ("one", "two"):
        source.write_text(text)
        libraries |= {build.built(flags) for flags in build.INSTRUCTION_SETS.values()}
    assert len(libraries) == 2 * len(build.INSTRUCTION_SETS)


def test_a_killed_build_blocks_nobody_and_ranks_then_build_once(compiler):
    folder = compiler("touch started; sleep 600")
    with subprocess.Popen(BUILD, start_new_session=True) as killed:
        while not (folder / "started").exists():
            assert killed.poll() is None
            time.sleep(0.05)
        os.killpg(killed.pid, signal.SIGKILL)

    compiler(f"sleep 0.2; {WRITES_ITS_OUTPUT}")
    ranks = [subprocess.Popen(BUILD, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert len({rank.communicate(timeout=120)[0] for rank in ranks}) == 1
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert (folder / "outputs").read_text().count(".so\n") == 1


def test_loading_built_kernels_imports_no_compiler_machinery():
    code = (
        "import sys; from tests.support.models import *; from turnout_plugins.blocks.optimized import Optimized;"
        "from turnout_plugins.losses.fused import FusedCrossEntropy; shape = small_shape();"
        "local_model(shape, Optimized(kernels='native'), FusedCrossEntropy()).model(random_batch(shape)).backward();"
        "print(*{'torch._dynamo', 'torch.utils.cpp_extension', 'sympy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
