"""What executors do to a block of a log before Spark gets it: fix its types, and read its times and numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells, times
from ctrmill.formats.logs.detecting import decimals
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.logs.reading.raw_rows import read_raw

# As seconds this is the year 5138, and as milliseconds 1973. So a number's size tells its unit.
LEAST_MILLISECONDS = 1e11


def read_times(column: cells.Column, format: str | None, zone: str) -> times.Instants:
    """With no `format`, a time is typed, in ISO 8601, or in seconds or milliseconds since 1970."""
    kind = column.type
    if format or pa.types.is_temporal(kind):
        return times.TimeFormat(format, zone).parse(column)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return _counted(column)
    coded = cells.categories(column)
    dated = cells.matches(coded.dictionary, r"^\d{4}-")
    found = np.empty(len(dated), np.int64)
    found[dated] = times.TimeFormat(None, zone).parse(coded.dictionary.filter(dated))
    found[~dated] = _counted(coded.dictionary.filter(~dated))
    return found.take(np.asarray(coded.indices))


def _counted(column: cells.Column) -> times.Instants:
    numbers = pa.array(cells.numbers(column))
    seconds, milliseconds = (times.TimeFormat(unit).parse(numbers) for unit in ("seconds", "milliseconds"))
    return np.where(np.abs(numbers) < LEAST_MILLISECONDS, seconds, milliseconds)


def _as(column: cells.Column, kind: pa.DataType) -> pa.Array:
    """Text is trimmed, and an empty cell is null, so a CSV file and its Parquet copy give the same."""
    column = cells.unchunked(column)
    if kind == pa.string():
        if pa.types.is_dictionary(column.type):
            return _as(column.dictionary, kind).take(column.indices)
        text = cells.trimmed(cells.flat_text(column))
        return pc.if_else(pc.equal(text, ""), None, text)
    if kind == pa.list_(pa.string()) and arrays.is_list(column.type):
        values, offsets = arrays.split_lists(column)
        return arrays.join_lists(cells.unchunked(cells.text(values)), offsets, arrays.absent_rows(column)).cast(kind)
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    return column.cast(options=pc.CastOptions(kind, allow_time_truncate=True))


@dataclass(frozen=True)
class Parser:
    """Gives `row`, `time`, `reason`, `place`, each of the `columns`, and then each of the `numbers` as a double.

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

    def own_names(self, names: Sequence[str]) -> dict[str, str]:
        """Each wanted column that a file has, with its spelling there."""
        folded = {name_key(name): name for name in names}
        found = {name: name if name in names else folded.get(name_key(name)) for name in self.columns}
        return {name: own for name, own in found.items() if own is not None}

    def batches(self, piece: pieces.Piece, log_name: str, first_row: int) -> Iterator[pa.RecordBatch]:
        own = self.own_names(piece.log.names)
        for raw in read_raw(piece):
            count, lines = len(raw.rows), raw.lines[raw.verdicts.kept]
            cell = {name: raw.columns[own[name]] if name in own else pa.nulls(count) for name in self.columns}
            instants = read_times(cell[self.time], self.time_format, self.zone) if self.time else np.zeros(count, int)
            values = [raw.rows + first_row, instants, pa.nulls(count, pa.string()), pa.nulls(count, pa.string())]
            values += [self._typed(name, cell[name], log_name) for name in self.columns]
            values += [self._numbers(name, cell[name], piece, log_name, lines) for name in self.numbers]
            batch, bad = pa.record_batch(values, schema=self.schema), instants <= times.UNREADABLE
            if bad.any():
                unread = f"'{self.time}' is not a time (for another spelling, give {self.time_key})"
                reasons = np.where(instants[bad] == times.MISSING, f"'{self.time}' is empty", unread)
                raw.verdicts.reject(bad, pa.array(reasons))
                batch = batch.filter(~bad)
            yield batch
            if rejected := raw.rejected():
                places = pc.binary_join_element_wise(f"{log_name}, line ", rejected["line"].cast(pa.string()), "")
                given = {"c0": pc.add(rejected["row"], first_row), "c2": rejected["reason"], "c3": places}
                filled = [given.get(each.name, pa.nulls(len(rejected), each.type)) for each in self.schema]
                yield pa.record_batch(filled, schema=self.schema)

    def _typed(self, name: str, column: cells.Column, log_name: str) -> pa.Array:
        try:
            return _as(column, self.columns[name])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"{log_name}: '{name}' holds {column.type} here and {self.columns[name]} elsewhere: {error}. "
                "Give it one type in all the logs."
            ) from None

    def _numbers(
        self, name: str, column: cells.Column, piece: pieces.Piece, log_name: str, lines: times.Instants
    ) -> pa.Array:
        decimal = piece.log.source.reading.decimal
        if name_key(name) in map(name_key, piece.log.unmarked):
            decimals.refuse_thousands(log_name, name, column, lines)
        numbers = cells.numbers(column, decimal)
        if not decimal and len(unread := np.flatnonzero(np.isinf(numbers))):
            spelled = cells.trimmed(column.take(unread))
            for at in np.flatnonzero(decimals.ambiguous(spelled))[:1]:
                cause = f"'{name}' is {spelled[at].as_py()!r:.40}"
                raise DataError(f"{log_name}, line {lines[unread[at]]}: {cause}. {decimals.ADVICE}")
        return pa.array(numbers, from_pandas=True)
