"""From `--vary` arguments to the grid of variants."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from turnout.base.errors import UserError
from turnout.base.redaction import redact
from turnout.launch.launcher import MAX_RANKS

MAX_VARIANTS = 32
_LAUNCH_KEYS = ("nproc", "nodes")
_MEANINGLESS_ALONE = re.compile(r"[-+.\d].*|true|false|null|auto|[\[{].*", re.IGNORECASE)


@dataclass(frozen=True)
class Variant:
    """One cell of the grid."""

    name: str
    settings: dict[str, str]
    """Each varied key's value, as it was typed."""
    nproc: int
    nodes: tuple[int, ...]
    """The node count of each launch. With several, each takes an equal part of the steps and the next resumes."""

    @property
    def shown(self) -> dict[str, str]:
        """The settings, as a report may hold them."""
        return {key: redact(value) for key, value in self.settings.items()}

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.settings.items() if key not in _LAUNCH_KEYS]


@dataclass(frozen=True)
class _Axis:
    keys: list[str]
    values: list[str]

    def label(self, value: str) -> str:
        """A name such as `pure` speaks for itself, and a number needs its key."""
        keyed = any(map(_MEANINGLESS_ALONE.fullmatch, self.values))
        return f"{'+'.join(self.keys)}={value}" if keyed else value


def grid(vary: Sequence[str], nproc: int) -> list[Variant]:
    """Every combination of the values, with the last `--vary` changing fastest."""
    axes = [_read_axis(text) for text in vary]
    keys = [key for axis in axes for key in axis.keys]
    if repeated := _repeated(keys):
        raise UserError(f"--vary: {repeated} is varied twice. List all of its values in one --vary.")
    if "run_dir" in keys:
        raise UserError("--vary: run_dir cannot be varied. Each variant gets a folder of its own under --out.")
    if (count := math.prod(len(axis.values) for axis in axes)) > MAX_VARIANTS:
        raise UserError(f"--vary: that is {count:,} variants, and a report holds {MAX_VARIANTS}. Vary less at once.")
    variants = []
    for values in product(*(axis.values for axis in axes)):
        chosen = list(zip(axes, values, strict=True))
        settings = {key: value for axis, value in chosen for key in axis.keys}
        name = ", ".join(axis.label(redact(value)) for axis, value in chosen) or "as given"
        ranks = _count("nproc", settings.get("nproc", str(nproc)))
        nodes = tuple(_count("nodes", part) for part in settings.get("nodes", "1").split(":"))
        if ranks * max(nodes) > MAX_RANKS:
            raise UserError(f"{name}: {ranks * max(nodes):,} ranks, where one machine runs at most {MAX_RANKS}.")
        variants.append(Variant(name, settings, ranks, nodes))
    return variants


def _read_axis(text: str) -> _Axis:
    left, _, right = text.partition("=")
    keys, values = [key.strip() for key in left.split("+")], _split(right)
    if not all(keys) or not all(values):
        raise UserError(f"--vary '{text[:80]}': write it as KEY=A,B, such as --vary block=standard,optimized.")
    if repeated := _repeated(values):
        raise UserError(f"--vary {left}: {repeated} is listed twice. To repeat a variant, use --seeds.")
    return _Axis(keys, values)


def _split(text: str) -> list[str]:
    """Cut at each comma that is outside brackets and quotes, so that a value may be a list or a mapping."""
    values, depth = [""], 0
    for token in re.findall(r"""(?<!\w)"[^"]*"|(?<!\w)'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _repeated(words: Sequence[str]) -> str | None:
    seen: set[str] = set()
    for word in words:
        if word in seen:
            return word
        seen.add(word)
    return None


def _count(key: str, text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text.strip()):
        raise UserError(f"{key}: expected a whole number from 1 to {MAX_RANKS}, not '{text[:40]}'.")
    return int(text)
