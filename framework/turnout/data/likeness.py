"""Telling whether a run's data is what it was, when a copy in a bucket cannot be read whole to find out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from turnout.base.storage import signature
from turnout.contracts.source import TokenStream
from turnout.data.cache import hash_of


@dataclass(frozen=True)
class Likeness:
    glances: Mapping[str, str | None] = field(default_factory=dict)
    """The fingerprints of `train` and `val` from a glance at each stream, which any copy can give."""
    streamed: Sequence[TokenStream] = ()
    """The streams that had only that glance. The versions of their objects show whether they were written."""
    _versions: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        versions = {stream.name: hash_of([signature(file) for file in stream.files]) for stream in self.streamed}
        self._versions.update(versions)

    def record(self) -> dict[str, Any]:
        return {"glances": dict(self.glances), "versions": self._versions}

    def matches(self, record: Mapping[str, Any], split: str, fingerprint: str | None) -> bool:
        if not (self.streamed or record.get("versions")):
            return record.get(split) == fingerprint
        return alike(record, self.record(), split)


def alike(one: Mapping[str, Any], other: Mapping[str, Any], split: str) -> bool:
    """For two records, of which one at least is of streamed data."""
    ours, theirs = one.get("versions", {}), other.get("versions", {})
    unwritten = all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())
    return unwritten and one.get("glances", {}).get(split) == other.get("glances", {}).get(split)
