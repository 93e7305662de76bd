"""Reads a piece of a log as named columns, and parses its numbers and times in the one way that all commands share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells, times
from ctrmill.formats.features.block import REJECTED
from ctrmill.formats.logs.decoding import json_lines, text, typed, typed_files
from ctrmill.formats.logs.decoding.verdicts import Faults, Verdicts
from ctrmill.formats.logs.detecting import decimals
from ctrmill.formats.logs.opening import lines, unpacked
from ctrmill.formats.logs.opening.log import Log, LogFile, Reading
from ctrmill.formats.logs.reading.pieces import Piece, line_blocks

_ANY_TIME = times.TimeFormat()


@dataclass(frozen=True)
class RawRows:
    """Consecutive rows of a log. Parse their `columns`, add to `faults`, and call `drop_faulty` on the result."""

    log: Log
    columns: dict[str, cells.Column]  # of the rows that could be split into columns
    verdicts: Verdicts
    first_row: int
    texts: Callable[[NDArray[np.int64]], pa.StringArray]  # the text of the rows at some indices, for error reports
    faults: Faults = field(default_factory=list)  # each a reason, and a mask over `columns`

    @staticmethod
    def of_columns(columns: Mapping[str, pa.Array]) -> "RawRows":
        """Rows that are in memory already, and belong to no file."""
        log, count = Log(LogFile("", 0, Reading()), tuple(columns)), len(next(iter(columns.values())))
        return RawRows(log, dict(columns), Verdicts("", np.arange(count)), 0, lambda rows: pa.repeat("", len(rows)))

    @property
    def rows(self) -> NDArray[np.int64]:
        """The numbers of the rows that are kept so far."""
        return self.verdicts.kept + self.first_row

    def numbers(self, name: str, missing: Collection[str] = ()) -> pa.Array:
        """Parse a column as `cells.coded_numbers` does. A cell such as 1,5 is a fault, unless --decimal is given.

        One such as 3.000 may raise a `DataError`: its rows are the large values, so rejecting them would skew the rest.
        """
        column, decimal = self.columns[name], self.log.source.reading.decimal
        column = cells.categories(column, missing=missing) if missing else column
        if name in self.log.unmarked:
            decimals.refuse_thousands(self.log.path, name, column, self.verdicts.lines[self.verdicts.kept])
        numbers = cells.coded_numbers(column, decimal)
        spelled = not decimal and pa.types.is_dictionary(numbers.type) and cells.may_need_decimal(column.type)
        if spelled and np.isinf(numbers.dictionary).any():
            bad = np.isinf(np.asarray(arrays.decoded(numbers)))
            bad[bad] = decimals.ambiguous(cells.trimmed(column.filter(bad)))
            self.faults.append((f"'{name}' needs --decimal: comma if like 1.234,5, or point if like 1,234.5", bad))
        return numbers

    def instants(
        self, name: str, format: times.TimeFormat = _ANY_TIME, missing: Collection[str] = ()
    ) -> times.Instants:
        """Parse the column of the rows' own times: microseconds since 1970, `times.MISSING` or `times.UNREADABLE`."""
        format = times.TimeFormat("seconds") if name in self.log.from_zero else format
        return format.parse(self.columns[name], missing)

    def drop_faulty(self, table: pa.RecordBatch) -> pa.RecordBatch:
        """Reject the rows that have `faults`, and remove them from a `table` that was made of `columns`."""
        good = self.verdicts.reject_all(self.faults)
        return table if good.all() else table.filter(good)

    def rejected(self) -> pa.RecordBatch:
        """The rows that are rejected so far, in the schema `REJECTED`."""
        bad, reasons = self.verdicts.rejected()
        texts = self.texts(bad) if len(bad) else reasons
        columns = [pa.repeat(self.log.path, len(bad)), self.verdicts.lines[bad], bad + self.first_row, reasons, texts]
        return pa.record_batch(columns, schema=REJECTED)


def read_raw(piece: Piece) -> Iterator[RawRows]:
    """Read a piece's rows in order, a bounded number at a time. A row that cannot be split into columns is rejected."""
    log, count = piece.log, 0
    if piece.rows != 0:
        for rows in _text_rows(piece) if log.source.groups is None else _typed_rows(piece):
            count += len(rows.verdicts.lines)
            codes = np.zeros(len(rows.verdicts.kept), np.int32)
            for name, value in log.partitions:
                rows.columns[name] = pa.DictionaryArray.from_arrays(codes, [value or ""])
            yield rows
    if piece.rows not in (None, count):
        raise DataError(f"{log.path} changed while it was being read. Wait until it is whole, and run again.")


def _text_rows(piece: Piece) -> Iterator[RawRows]:
    log, source = piece.log, piece.log.source
    row, line = piece.first_row, source.first_line + piece.lines_above
    chunks = lines.chunks(source, max(piece.start - 1, 0))
    for found in unpacked.load(piece.unpacked) if piece.unpacked else line_blocks(piece, chunks):
        if len(found.rows) and source.json is not None:
            yield from _json_rows(log, source.json, found.rows, row, found.line_numbers + line)
        elif len(found.rows):
            verdicts = Verdicts(log.path, found.line_numbers + line)
            yield RawRows(log, text.parse(found, log, verdicts), verdicts, row, partial(_lines_at, found.rows))
        row, line = row + len(found.rows), line + found.count


def _lines_at(rows: pa.BinaryArray, places: NDArray[np.int64]) -> pa.StringArray:
    return text.readable(rows.take(places))


def _json_rows(
    log: Log, types: pa.Schema, rows: pa.BinaryArray, row: int, numbers: NDArray[np.int64]
) -> Iterator[RawRows]:
    schema = pa.schema([types.field(name) for name in typed.top_columns(log.stored_names.values(), types.names)])
    verdicts, stretches = Verdicts(log.path, numbers), json_lines.batches(rows, schema)
    start = 0
    for batch, bad in stretches:
        stop = start + len(bad)
        own = verdicts.part(start, stop)
        own.reject(bad, "not one whole JSON object in UTF-8")
        columns = typed.plain_columns(batch, log, own)
        yield RawRows(log, columns, own, row + start, partial(_lines_at, rows[start:stop]))
        start = stop


def _cells_at(batch: pa.RecordBatch, names: Iterable[str], places: NDArray[np.int64]) -> pa.StringArray:
    return pc.binary_join_element_wise(*(typed.texts(typed.column(batch, name).take(places)) for name in names), "\t")


def _typed_rows(piece: Piece) -> Iterator[RawRows]:
    log, row = piece.log, piece.first_row
    own = list(log.stored_names.values() or log.stored[:1])  # where only partitions are read, any column gives the rows
    for batch in typed_files.batches(log.source, slice(piece.start, piece.stop), own):
        verdicts = Verdicts(log.path, np.arange(len(batch)) + piece.lines_above + row - piece.first_row + 1)
        yield RawRows(log, typed.plain_columns(batch, log, verdicts), verdicts, row, partial(_cells_at, batch, own))
        row += len(batch)
