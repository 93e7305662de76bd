"""Reads the run.json of earlier layouts as one of today's. The checkpoints' files need no change.

Layout 1 had older names for some settings, one stream of rows, and in every table a row for every id.
Layout 2 only lacks some keys that have defaults.
"""

import posixpath
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.store.versions import Version
from ctrmill.train.data.fields import Fields, IdRanges, Ranges
from ctrmill.train.settings import ALIASES

_TABLES = "vectors", "linear", "wide", "contexts"


@dataclass(frozen=True, kw_only=True)
class _Shape(Document):
    schema: Schema
    dropped: tuple[str, ...] = ()
    ranges: Ranges  # the ids that have rows
    table_rows: dict[str, int] = field(default_factory=dict)  # always empty
    label_rates: tuple[float, ...] = ()
    negative_rate: float = 1.0


@dataclass(frozen=True, kw_only=True)
class _Checkpoint(Document):
    state: dict[str, Any]
    shards: int
    now: tuple[float, float]
    arrays: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _Record(Document):
    layout: int
    settings: dict[str, Any]
    shape: _Shape
    data: list[Any]
    warm_start: str | None = None
    seen: list[Any] = field(default_factory=list)
    last: _Checkpoint | None = None
    best: _Checkpoint | None = None
    scheduled: _Checkpoint | None = None


def _checkpoint(old: _Checkpoint, ids: IdRanges) -> dict[str, Any]:
    names = (name for name in _TABLES if f"{name}.weights" in old.arrays)
    tables = {name: {"ranges": ids.ranges, "shards": old.shards} for name in names}
    return {"state": old.state, "now": old.now, "arrays": old.arrays, "tables": tables}


def upgrade(source: str, content: object) -> dict[str, Any]:
    """Turn the content of the file `source` into that of today's layout. Raises `DataError` if it is damaged."""
    if isinstance(content, dict) and content.get("layout") == 2:
        return {key: value for key, value in content.items() if key != "layout"}
    old = documents.check(_Record, content, f"{source} is damaged", DataError)
    shape, ids = old.shape, IdRanges.union(old.shape.ranges)
    fields = Fields.of(Version.at(posixpath.join(posixpath.dirname(source), "encoding")).manifest, shape.dropped)
    # That layout has no checksum. The run's copy of the manifest has one, and repeats all that decides a score.
    if (shape.schema, shape.dropped, ids) != (fields.schema, fields.dropped, fields.id_ranges(fields.categorical)):
        raise DataError(
            f"{source} is damaged: its fields are not those of the run's encoding/. Restore it from a copy."
        )
    settings = {ALIASES.get(key, key): value for key, value in old.settings.items()} | {"streams": 1}
    if "precision" in settings:
        settings["scoring_precision"] = settings["precision"]
    checkpoints = {"last": old.last, "best": old.best, "scheduled": old.scheduled}
    return {
        "settings": settings,
        "fields": asdict(replace(fields, label_rates=shape.label_rates, negative_rate=shape.negative_rate)),
        "data": old.data,
        "warm_start": old.warm_start,
        "seen": old.seen,
    } | {name: _checkpoint(kept, ids) for name, kept in checkpoints.items() if kept}
