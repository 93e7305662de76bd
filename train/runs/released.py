"""Reads the run.json of earlier layouts as one of today's. The checkpoints' files need no change.

Layout 1 had older names for some settings, one stream of rows, and in every table a row for every id.
Layout 2 only lacks some keys that have defaults.
"""

import posixpath
from dataclasses import asdict
from typing import Any

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.store.versions import Version
from ctrmill.train.data.fields import Fields, IdRanges

_TABLES = "vectors", "linear", "wide", "contexts"
_RENAMED = {
    "rate": "learning_rate",
    "table_rate": "table_learning_rate",
    "width": "embedding_dim",
    "spread": "init_range",
    "hidden": "hidden_units",
}


def _checkpoint(old: dict[str, Any], ids: IdRanges) -> dict[str, Any]:
    names = (name for name in _TABLES if f"{name}.weights" in old["arrays"])
    tables = {name: {"ranges": ids.ranges, "shards": old["shards"]} for name in names}
    return {key: old[key] for key in ("state", "now", "arrays")} | {"tables": tables}


def _from_layout_1(source: str, old: dict[str, Any]) -> dict[str, Any]:
    shape, ids = old["shape"], IdRanges.union(old["shape"]["ranges"])
    schema = documents.check(Schema, shape["schema"], f"{source} is damaged", DataError)
    fields = Fields.of(Version.at(posixpath.join(posixpath.dirname(source), "encoding")).manifest, shape["dropped"])
    # That layout has no checksum. The run's copy of the manifest has one, and repeats all that decides a score.
    if (schema, shape["dropped"], ids) != (fields.schema, [*fields.dropped], fields.id_ranges(fields.categorical)):
        raise ValueError("its fields are not those of the run's encoding/")
    settings = {_RENAMED.get(key, key): value for key, value in old["settings"].items()} | {"streams": 1}
    if "precision" in settings:
        settings["scoring_precision"] = settings["precision"]
    own = asdict(fields) | {key: shape[key] for key in ("label_rates", "negative_rate")}
    kept = {name: old[name] and _checkpoint(old[name], ids) for name in ("last", "best", "scheduled")}
    return {key: old[key] for key in ("data", "warm_start", "seen")} | kept | {"settings": settings, "fields": own}


def upgrade(source: str, content: Any) -> dict[str, Any]:
    """Turn the content of the file `source` into that of today's layout. Raises `DataError` if it is damaged."""
    try:
        if content["layout"] == 2:
            return {key: value for key, value in content.items() if key != "layout"}
        return _from_layout_1(source, content)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"{source} is damaged: {error!r}. Restore it from a copy.") from None
