import os
import subprocess
import sys

import pytest

from tests.support.commands import losses, turnout
from turnout import UserError
from turnout.registry.scaffold import KINDS, write_package


def test_new_packages_install_pass_their_tests_and_train_together(tmp_path, recipe):
    for kind in KINDS:
        turnout("plugins", "new", kind, f"my-{kind}", cwd=tmp_path)
    packages = [tmp_path / f"my-{kind}" for kind in KINDS]
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, *packages], check=True)
    site = {"PYTHONPATH": str(tmp_path / "site")}
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *packages],
        cwd=tmp_path,
        env=os.environ | site | {"PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert f"{2 * len(KINDS)} passed" in tests.stdout, tests.stdout
    parts = [f"{kind}=my-{kind}" for kind in KINDS if kind not in ("architecture", "adapter", "callback")]
    parts.append("callbacks=my-callback")
    turnout("train", recipe, *parts, "train.steps=20", "--nproc", 2, env=site)
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 1


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("blok", "mine", "Did you mean 'block'"),
        ("block", "../mine", "cannot name a package"),
        ("block", "standard", "is taken"),
        ("block", "plugins", "is taken"),
        ("block", "existing", "already exists"),
    ],
)
def test_a_name_that_cannot_work_is_refused_and_nothing_is_written(tmp_path, kind, name, message):
    (tmp_path / "existing").mkdir()
    with pytest.raises(UserError, match=message):
        write_package(kind, name, tmp_path)
    assert list(tmp_path.rglob("*")) == [tmp_path / "existing"]
