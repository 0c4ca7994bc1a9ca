"""A new plugin package, written from the templates beside this file."""

import importlib.util
import re
from pathlib import Path
from string import Template

from turnout.base.errors import UserError, suggestion
from turnout.registry.discovery import Registry

_TEMPLATES = Path(__file__).with_name("templates")
KINDS = ("precision", "mixin", "block", "adapter", "mesh", "partitioner", "callback", "architecture")


def usage(kind: str, name: str) -> str:
    """The commands that use a new component, one a line."""
    if kind == "architecture":
        model = "model={norm: rmsnorm, mlp: swiglu, positions: rope, bias: false, window: [16, null]}"
        train = f'turnout train quickstart "{model}" run_dir=runs/{name}'
        return f"{train}\nturnout export runs/{name} {name}-model --architecture {name}"
    if kind == "adapter":
        tune = f"turnout train quickstart model.init_from=runs/quickstart adapter={name} run_dir=runs/{name}"
        return f"turnout train quickstart\n{tune}"
    return f"turnout train quickstart {'callbacks' if kind == 'callback' else kind}={name} run_dir=runs/{name}"


def write_package(kind: str, name: str, parent: Path) -> Path:
    """Write `parent/name`, whose one component is called `name`."""
    if kind not in KINDS:
        raise UserError(f"There is no template for '{kind}'. {suggestion(kind, KINDS)}")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name) or len(name) > 64:
        raise UserError(f"'{name[:80]}' cannot name a package. Use letters, digits, '-' and '_', such as my-{kind}.")
    words = re.split("[-_]", name.lower())
    folder, module = parent / name, "_".join(["turnout", *words])
    if folder.exists():
        raise UserError(f"{folder} already exists. Choose another name, or another working folder.")
    taken = any(offer.answers_to(name) for offer in Registry.installed().of_kind(kind))
    if taken or name.lower() in ("auto", "null", "true", "false") or importlib.util.find_spec(module):
        raise UserError(f"The name '{name}' is taken. Choose another.")
    title = "".join(map(str.title, words)) + "Options"
    values = {"kind": kind, "name": name, "module": module, "package": module.replace("_", "-"), "Class": title}
    values["usage"] = usage(kind, name)
    files = {
        "pyproject.toml": "pyproject",
        "README.md": "readme",
        f"src/{module}/__init__.py": "hooks",
        f"src/{module}/{kind}.py": kind,
        f"tests/test_{module}.py": "test",
    }
    try:
        for path, template in files.items():
            text = Template((_TEMPLATES / f"{template}.txt").read_text(encoding="utf-8")).substitute(values)
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}.") from error
    return folder
