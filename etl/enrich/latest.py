"""For --latest: each key's histories and counts just after the logs end, which a server would look up."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.engines.base import Batches
from ctrmill.etl.enrich import lookups
from ctrmill.etl.enrich.blocks import with_columns
from ctrmill.etl.enrich.columns import EventColumn, has_key, key_of, parts_of
from ctrmill.etl.enrich.lookups import QUERIES, Entries
from ctrmill.etl.enrich.steps import DerivedStep, FeatureGroup
from ctrmill.etl.enrich.timeline import Timeline
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files


def paths(keys: Sequence[FeatureGroup], folder: str | None) -> list[str]:
    """A folder for each key that features are grouped by."""
    if folder is None:
        return []
    if not keys:
        raise UsageError("--latest writes each key's histories and counts, and the spec has none.")
    found: list[str] = []
    for group in keys:
        path = files.join(
            folder, "by-" + ("-".join(re.sub(r"\W", "_", column.name) for column in group.inputs) or "all")
        )
        found.append(f"{path}-{len(found)}" if path in found else path)
    return found


def _queries(keys: pa.Array, now: int) -> pa.RecordBatch:
    return pa.record_batch({"key": keys, "at": np.full(len(keys), now)})


class LatestValues:
    """The values that an event at the time `now` would get, for each value of one key.

    Among them are the derived columns that read only the key and its features, such as a click rate.
    """

    def __init__(self, group: FeatureGroup, steps: Sequence[DerivedStep], now: int) -> None:
        self.group, self.now, self.columns, self.derived = group, now, [*group.inputs, *group.columns], []
        for step in steps:
            if step.inputs and {*step.inputs} <= {*self.columns} and step.columns[0] not in self.columns:
                self.derived.append(step)
                self.columns += step.columns

    def entries(self, first: int, rows: pa.RecordBatch) -> Entries:
        keys = key_of(self.group.inputs, rows)
        yield QUERIES, _queries(keys.filter(has_key(keys) & (np.asarray(rows["time"]) < self.now)).unique(), self.now)
        yield from self.group.facts(first, self.now - 1, rows, keys)

    def rows(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        """Yield the values of one share's keys, in order."""
        by, measures = self.group.inputs, self.group.measures
        asked: list[pa.Array] = [pa.array([], pa.string())]
        lines: Sequence[Timeline] = ()
        for found, lines in lookups.timelines(measures, batches, self.now):  # noqa: B007
            asked += [queries["key"] for queries in found[QUERIES]]
        keys = pa.concat_arrays([*asked, *(line.keys for line in lines)]).unique()
        for queries in lookups.in_steps(measures, _queries(keys.take(pc.sort_indices(keys)), self.now)):
            values = map(EventColumn.from_keys, by, parts_of(queries["key"], len(by)))
            rows = with_columns(lookups.answers(measures, lines, queries), (each.slot for each in by), values)
            for step in self.derived:
                rows = step.apply(rows)
            yield rows
