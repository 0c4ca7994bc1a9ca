"""Which source reads some files, when the user names none."""

from collections.abc import Collection, Sequence
from pathlib import Path

from turnout.base.errors import UserError
from turnout.contracts.source import Claim, DataSource
from turnout.registry.discovery import Registry


def claimant(path: Path, files: Sequence[Path], options: Collection[str], registry: Registry) -> type[DataSource]:
    """The source that is surest of a path's files. Where none knows them, the options that were given decide."""
    claims: dict[Claim, dict[str, type[DataSource]]] = {}
    broken = []
    for offer in registry.of_kind("source"):
        try:
            kind = offer.load()
            claims.setdefault(kind.claim(files), {})[offer.qualified_name] = kind
        except Exception as error:  # A broken plugin fails only the recipes that need it.
            broken.append(f"The source '{offer.qualified_name}' is broken: {error}")
    surest = max(claims, default=Claim.NO)
    chosen = claims[surest] if surest > Claim.IF_ASKED else {}
    if surest <= Claim.POSSIBLE and options and not _taking(options, chosen):
        chosen = _taking(options, claims.get(Claim.IF_ASKED, {})) or chosen
    if not chosen:
        raise UserError("\n".join([f"no source reads {path}. See `turnout plugins`.", *broken]))
    if len(chosen) > 1:
        raise UserError(f"{path} could be read by {' or '.join(chosen)}. Choose one with {{path: ..., source: ...}}.")
    return next(iter(chosen.values()))


def _taking(options: Collection[str], kinds: dict[str, type[DataSource]]) -> dict[str, type[DataSource]]:
    return {name: kind for name, kind in kinds.items() if set(options) <= kind.model_fields.keys()}
