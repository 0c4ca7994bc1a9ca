"""Build the sdist and a wheel from it, install the wheel in a new environment, and use it outside the checkout.

The new environment borrows this one's libraries, so that torch is not downloaded again. It has no Transformers, so it
gets the latest `tokenizers`, as a plain install does. The tests cannot: Transformers holds them at an older one.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import numpy as np
import yaml
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from turnout.api import load_tokenizer

CHECKOUT = Path(__file__).parents[1]
TOKENIZER = "openai-community/gpt2"


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def install(folder):
    """Returns the new environment's folder of programs."""
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=CHECKOUT)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, *folder.glob("*.tar.gz"))

    (borrowed := folder / "libraries").mkdir()
    for library in Path(np.__file__).parents[1].iterdir():
        if not library.name.startswith(("transformers", "tokenizers", "turnout")):
            (borrowed / library.name).symlink_to(library)
    venv.create(folder / "env")
    site, python = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"})), folder / "env/bin/python"
    (site / "libraries.pth").write_text(str(borrowed), encoding="utf-8")
    run(*pip, "--python", python, "install", "--no-warn-conflicts", *folder.glob("*.whl"))
    for package in ("turnout", "tokenizers"):
        assert run(python, "-c", f"import {package}; print({package}.__file__)", cwd=folder).startswith(str(site))
    return python.parent


def check_kernels(programs, folder):
    for run_dir, compiler, kernels in (("bare", {"CXX": "no-such-compiler"}, "reference"), ("built", {}, "native")):
        overrides = ["train.steps=5", "device=cpu", f"run_dir={run_dir}"]
        output = run(programs / "turnout", "train", "quickstart", *overrides, cwd=folder, env=os.environ | compiler)
        assert yaml.safe_load((folder / run_dir / "recipe.yaml").read_bytes())["block"]["kernels"] == kernels, output
        assert all(reason in output for reason in compiler.values()), output


def check_tokenizer(programs, folder):
    """Prepare, train, generate and export there, and compare with this environment's version of the library."""

    def turnout(*arguments):
        return run(programs / "turnout", *arguments, cwd=folder)

    text = "".join(page.read_text(encoding="utf-8") for page in sorted(CHECKOUT.glob("docs/*.md"))) * 3
    (folder / "corpus.txt").write_text(text, encoding="utf-8")
    turnout("prepare", "corpus.txt", "--out", "prepared", "--tokenizer", TOKENIZER)
    expected = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json")).encode(text + "<|endoftext|>").ids
    assert np.fromfile(folder / "prepared/tokens.raw", "<u2").tolist() == expected

    sizes = ["model.n_layers=1", "model.n_heads=2", "model.d_model=32", "model.seq_len=32", "train.global_batch=2"]
    turnout("train", "base", "data.train=prepared", "train.steps=2", "device=cpu", "run_dir=tokenized", *sizes)
    options = ["--prompt", "naïve", "--max-tokens", 8, "--temperature", 0, "--ignore-eos", "precision.dtype=fp32"]
    sample = turnout("generate", "tokenized", *options)
    turnout("export", "tokenized", "exported")
    assert len(sample) > len("naïve\n") and turnout("generate", "exported", *options) == sample
    assert json.loads((folder / "exported/config.json").read_bytes())["eos_token_id"] == expected[-1]

    resave = "import tokenizers; tokenizers.Tokenizer.from_file('prepared/tokenizer.json').save('resaved.json')"
    run(programs / "python", "-c", resave, cwd=folder)
    assert load_tokenizer(folder / "resaved.json").encode(text) == expected[:-1]

    script = "from turnout.api import load_tokenizer as load; t = load('exported'); print(t.identity, t.fingerprint)"
    here = load_tokenizer(TOKENIZER)
    assert run(programs / "python", "-c", script, cwd=folder).split() == [here.identity, here.fingerprint]
    return run(programs / "python", "-c", "import tokenizers; print(tokenizers.__version__)").strip()


with tempfile.TemporaryDirectory(prefix="turnout wheel é ") as name:
    folder = Path(name)
    os.environ["TURNOUT_CACHE"] = str(folder / "cache")
    programs = install(folder)
    check_kernels(programs, folder)
    version = check_tokenizer(programs, folder)
    run(programs / "turnout", "plugins", "new", "block", "mine", cwd=folder)
print("The wheel trains on the native kernels, and without a compiler on the reference path.")
print(f"With tokenizers {version} and no Transformers, it prepares, trains, generates and exports.")
