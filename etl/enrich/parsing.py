"""Turns a piece of a log into Arrow batches for Spark, on an executor: with fixed types, times and numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells, times
from ctrmill.formats.logs.decoding.common_types import conformed
from ctrmill.formats.logs.detecting.matching import renamed
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.logs.reading.raw_rows import read_raw


@dataclass(frozen=True)
class Parser:
    """Makes batches of `row`, `time`, `reason`, `place`, the `columns`, and then the `numbers` as doubles.

    A rejected row has a `reason` and a `place`, and no other values.
    """

    columns: Mapping[str, pa.DataType]
    numbers: Sequence[str]
    time: str | None
    time_format: str | None
    zone: str
    time_key: str  # where the spec would give the format

    @property
    def schema(self) -> pa.Schema:
        kinds = [pa.int64(), pa.int64(), pa.string(), pa.string(), *self.columns.values()]
        return pa.schema([(f"c{at}", kind) for at, kind in enumerate(kinds + [pa.float64()] * len(self.numbers))])

    def batches(self, piece: pieces.Piece, log_name: str, first_row: int) -> Iterator[pa.RecordBatch]:
        """Read a piece of the log `log_name`, whose first row has this number. A column that it lacks is null."""
        own = renamed({name: name for name in piece.log.names}, self.columns)
        for raw in read_raw(piece):
            count, instants = len(raw.rows), np.zeros(len(raw.rows), int)
            raw.columns[""] = pa.nulls(count)
            if self.time:
                instants = raw.instants(own.get(self.time, ""), times.TimeFormat(self.time_format, self.zone))
                unread = f"'{self.time}' is not a time (for another spelling, give {self.time_key})"
                raw.faults.append((f"'{self.time}' is empty, or is 0 or -1", instants == times.MISSING))
                raw.faults.append((unread, instants == times.UNREADABLE))
            values = [raw.rows + first_row, instants, pa.nulls(count, pa.string()), pa.nulls(count, pa.string())]
            values += [self._typed(name, raw.columns[own.get(name, "")], log_name) for name in self.columns]
            numbers = (np.asarray(arrays.decoded(raw.numbers(own.get(name, "")))) for name in self.numbers)
            values += [pa.array(each, from_pandas=True) for each in numbers]
            yield raw.drop_faulty(pa.record_batch(values, schema=self.schema))
            if rejected := raw.rejected():
                places = pc.binary_join_element_wise(f"{log_name}, line ", rejected["line"].cast(pa.string()), "")
                given = {"c0": pc.add(rejected["row"], first_row), "c2": rejected["reason"], "c3": places}
                filled = [given.get(each.name, pa.nulls(len(rejected), each.type)) for each in self.schema]
                yield pa.record_batch(filled, schema=self.schema)

    def _typed(self, name: str, column: cells.Column, log_name: str) -> pa.Array:
        try:
            return conformed(column, self.columns[name], self.zone)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"{log_name}: '{name}' holds {column.type} here, which does not fit its type in the other logs: "
                f"{error}. Give it one type in all of them."
            ) from None
