"""Build the sdist and a wheel from it, install the wheel in a new environment, and train outside the checkout.

The new environment borrows this one's libraries, so that torch is not downloaded again, but not its Turnout.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import yaml


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, text=True, stdout=subprocess.PIPE, **options).stdout


with tempfile.TemporaryDirectory(prefix="turnout wheel é ") as name:
    folder = Path(name)
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=Path(__file__).parents[1])
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, *folder.glob("*.tar.gz"))

    venv.create(folder / "env")
    python = folder / "env/bin/python"
    run(*pip, "--python", python, "install", "--no-deps", "--no-index", *folder.glob("*.whl"))
    site = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import turnout; print(turnout.__file__)", cwd=folder).startswith(str(site))

    for run_dir, compiler, kernels in (("bare", {"CXX": "no-such-compiler"}, "reference"), ("built", {}, "native")):
        environment = os.environ | compiler | {"TURNOUT_CACHE": str(folder / "cache")}
        overrides = ["train.steps=5", "device=cpu", f"run_dir={run_dir}"]
        output = run(folder / "env/bin/turnout", "train", "quickstart", *overrides, cwd=folder, env=environment)
        assert yaml.safe_load((folder / run_dir / "recipe.yaml").read_bytes())["block"]["kernels"] == kernels, output
        assert all(reason in output for reason in compiler.values()), output
    run(folder / "env/bin/turnout", "plugins", "new", "block", "mine", cwd=folder)
print("The wheel trains on the native kernels, and without a compiler on the reference path.")
