"""Any categorical field's embeddings, with the values that they stand for."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features.vocabulary import FieldSummary, read_vocabulary
from ctrmill.train.data.fields import IdRanges
from ctrmill.train.embeddings.tables import TableSpec, chunks
from ctrmill.train.models import registry
from ctrmill.train.runs.checkpoints import Stored
from ctrmill.train.runs.run import Run


def _table(stored: Stored, field: str, name: str | None) -> TableSpec:
    fields = stored.fields
    if not stored.ids:
        raise UsageError(f"A run of {stored.settings.architecture} has no embeddings.")
    if field not in fields.categorical:
        raise UsageError(f"'{field}' has no embeddings. The fields that have are: {', '.join(fields.categorical)}.")
    own = [spec for spec in registry.build(stored.settings, fields).table_specs if field in (spec.fields or [field])]
    if not (chosen := [spec for spec in own if name in (None, spec.name)]):
        raise UsageError(f"'{field}' is not in that table. It is in: {', '.join(spec.name for spec in own) or 'none'}.")
    return max(chosen, key=lambda spec: spec.dim)


class FieldVectors:
    """Reads one field's embeddings from a run: from `table`, or else the widest table that has the field."""

    def __init__(self, run: Run, field: str, table: str | None) -> None:
        self._stored = Stored(run, run.best)
        self.table = _table(self._stored, field, table)
        self._summary: FieldSummary = next(each for each in run.encoding.manifest.fields if each.name == field)
        self._known = read_vocabulary(run.encoding.vocabulary, pc.field("field") == self._summary.owner).sort_by("id")
        self.ids = IdRanges.union(self._summary.ranges)
        columns = [("value", pa.string()), ("kind", pa.string()), ("id", pa.int64()), ("count", pa.int64())]
        self.schema = pa.schema([*columns, ("vector", pa.list_(pa.float32(), self.table.dim))])

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield a row for each id. `kind` is value; or missing, rare or bucket, and then there is no `value`."""
        summary, listed = self._summary, np.asarray(self._known["id"])
        for rows in chunks(len(self.ids)):
            ids = self.ids.ids_of(rows)
            places = np.searchsorted(listed, ids).clip(max=len(listed) - 1)
            known = self._known.take(pa.array(places, mask=listed[places] != ids)).combine_chunks().to_batches()[0]
            valued = np.asarray(pc.binary_length(known["value"]).fill_null(0)) > 0
            kinds = np.select(
                [valued, ids == summary.missing_id, ids == summary.rare_id], ["value", "missing", "rare"], "bucket"
            )
            weights = self._stored.current(self.table.name, ids)["weights"]
            vectors = pa.FixedSizeListArray.from_arrays(weights.ravel(), self.table.dim)
            values = pc.if_else(valued, known["value"], None)
            yield pa.record_batch([values, pa.array(kinds), ids, known["count"], vectors], schema=self.schema)
