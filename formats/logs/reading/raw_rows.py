"""Reads the rows of one piece of a log: as raw columns, or as blocks with the recipe applied."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import REJECTED
from ctrmill.formats.logs.decoding import json_lines, tables, text, typed
from ctrmill.formats.logs.decoding.verdicts import Verdicts
from ctrmill.formats.logs.opening import lines, unpacked
from ctrmill.formats.logs.opening.log import Log
from ctrmill.formats.logs.reading.pieces import Piece, line_blocks


@dataclass(frozen=True)
class RawRows:
    """A run of a log's rows, before a recipe is applied."""

    log: Log
    columns: dict[str, cells.Column]  # of the rows that `verdicts` kept as they were read
    verdicts: Verdicts
    first_row: int
    lines: NDArray[np.int64]  # of all the rows, kept or not. In a typed log, rows count from 1
    texts: Callable[[NDArray[np.int64]], pa.StringArray]  # the rows at some places, for people to read

    @property
    def rows(self) -> NDArray[np.int64]:
        """The numbers of the rows that are kept so far."""
        return self.verdicts.kept + self.first_row

    def rejected(self) -> pa.RecordBatch:
        """The rows that are rejected so far, in the schema `REJECTED`."""
        bad, reasons = self.verdicts.rejected()
        texts = self.texts(bad) if len(bad) else reasons
        columns = [pa.repeat(self.log.path, len(bad)), self.lines[bad], bad + self.first_row, reasons, texts]
        return pa.record_batch(columns, schema=REJECTED)


def read_raw(piece: Piece) -> Iterator[RawRows]:
    """The piece's rows in order, in runs of bounded size. A row that cannot be split into columns is rejected."""
    log, count = piece.log, 0
    if piece.rows != 0:
        for rows in _text_rows(piece) if log.source.groups is None else _typed_rows(piece):
            count += len(rows.lines)
            codes = np.zeros(len(rows.verdicts.kept), np.int32)
            for name, value in log.partitions:
                rows.columns[name] = pa.DictionaryArray.from_arrays(codes, [value or ""])
            yield rows
    if piece.rows not in (None, count):
        raise DataError(f"{log.path} changed while it was being read. Wait until it is whole, and run again.")


def _stored_names(log: Log) -> dict[str, str]:
    """Each column that is read, with its name in a typed log or in JSON."""
    stored = log.stored
    if not stored:
        with tables.opened(log.source) as table:
            stored = table.schema().names
    return {name: own for name, own in zip(log.columns, stored, strict=True) if name}


def _text_rows(piece: Piece) -> Iterator[RawRows]:
    log, source = piece.log, piece.log.source
    row, line = piece.first_row, source.first_line + piece.lines_above
    chunks = lines.chunks(source, max(piece.start - 1, 0))
    for found in unpacked.load(piece.unpacked) if piece.unpacked else line_blocks(piece, chunks):
        if len(found.rows) and source.json is not None:
            yield from _json_rows(log, found.rows, row, found.line_numbers + line)
        elif len(found.rows):
            verdicts = Verdicts(len(found.rows))
            columns = dict(text.parse(found, log, verdicts))
            yield RawRows(log, columns, verdicts, row, found.line_numbers + line, partial(_lines_at, found.rows))
        row, line = row + len(found.rows), line + found.count


def _lines_at(rows: pa.BinaryArray, places: NDArray[np.int64]) -> pa.StringArray:
    return text.readable(rows.take(places))


def _json_rows(log: Log, rows: pa.BinaryArray, row: int, numbers: NDArray[np.int64]) -> Iterator[RawRows]:
    names, sampled, start = _stored_names(log), log.source.json, 0
    assert sampled is not None
    schema = pa.schema([sampled.field(name) for name in typed.top_columns(list(names.values()), sampled.names)])
    for batch, bad in json_lines.batches(rows, schema):
        verdicts, stop = Verdicts(len(bad)), start + len(bad)
        verdicts.reject(bad, "not one whole JSON object in UTF-8")
        columns = typed.plain_columns(batch, names, log.singles, verdicts, strict=True)
        yield RawRows(log, columns, verdicts, row + start, numbers[start:stop], partial(_lines_at, rows[start:stop]))
        start = stop


def _cells_at(batch: pa.RecordBatch, names: Iterable[str], places: NDArray[np.int64]) -> pa.StringArray:
    return pc.binary_join_element_wise(*(typed.texts(typed.column(batch, name).take(places)) for name in names), "\t")


def _typed_rows(piece: Piece) -> Iterator[RawRows]:
    log, row, line = piece.log, piece.first_row, piece.lines_above + 1
    names = _stored_names(log)
    own = list(names.values()) or list(log.stored[:1])  # where only partitions are read, any column gives the rows
    for batch in tables.batches(log.source, slice(piece.start, piece.stop), own):
        verdicts = Verdicts(len(batch))
        columns = typed.plain_columns(batch, names, log.singles, verdicts)
        yield RawRows(log, columns, verdicts, row, np.arange(len(batch)) + line, partial(_cells_at, batch, own))
        row, line = row + len(batch), line + len(batch)
