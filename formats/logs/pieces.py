"""A log in pieces that tasks read alone: `cut`, then `scan` each, `settle` them, and `read` each.

Rows, their numbers and the log's digest are the same wherever it is cut.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from threading import Event

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import REJECTED, Block
from ctrmill.formats.logs import decimals, json_lines, lines, plain_text, tables, text, typed, unpacked
from ctrmill.formats.logs.log import Log
from ctrmill.formats.logs.rows import Verdicts, convert
from ctrmill.formats.records.codecs.streams import ahead

PIECE_BYTES = 64 << 20
_CHUNKS_AHEAD = 32  # enough to keep inflating while a file is flushed or uploaded


@dataclass(frozen=True)
class Piece:
    """The rows that start in a range of bytes, or of a typed log's groups. `Piece(log)` is the whole log."""

    log: Log
    start: int = 0
    stop: int | None = None
    first_row: int = 0
    lines_above: int = 0  # below the header
    rows: int | None = None  # kept and rejected, once scanned
    unpacked: str | None = None  # a file that `unpack` wrote. The rows are read from there, and not from the log


@dataclass(frozen=True)
class Scan:
    """What the first pass found in a piece."""

    start: int  # where the piece's rows really start and stop
    stop: int
    rows: int
    lines: int
    digests: bytes  # of each chunk of the log that starts in the piece
    files: tuple[unpacked.UnpackedFile, ...] = ()  # if it was unpacked


def cut(log: Log, piece_bytes: int = PIECE_BYTES) -> list[Piece]:
    """Pieces of about this size. A compressed or transcoded log is one piece, until `unpack` has read it."""
    source = log.source
    if source.groups is not None and not source.packing:
        before = np.cumsum((0, *source.groups[:-1])) // piece_bytes
        starts = np.flatnonzero(np.diff(before, prepend=-1)).tolist()
    else:
        starts = (
            list(range(0, source.size, piece_bytes))
            if source.size and not (source.is_stream or source.packing)
            else [0]
        )
    return [Piece(log, start, stop) for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def _line_blocks(piece: Piece, content: Iterator[tuple[int, bytes]]) -> Iterator[lines.Lines]:
    cutter = plain_text.blocks if piece.log.recipe.plain_text else lines.blocks
    return cutter(piece.log.source, content, piece.start, piece.stop)


def _in_small_blocks(piece: Piece) -> Piece:
    """Counting rows is fastest while their text is still in the processor's cache."""
    source = replace(piece.log.source, block_bytes=min(lines.BLOCK_BYTES, 2 * lines.CHUNK_BYTES))
    return replace(piece, log=replace(piece.log, source=source))


def _digested(
    content: Iterator[tuple[int, bytes]], digests: bytearray, low: int, high: int | None, stop: Event | None
) -> Iterator[tuple[int, bytes]]:
    """The same chunks. The digests of those that start from `low` to before `high` are added to `digests`."""
    for offset, chunk in content:
        if stop and stop.is_set():
            raise CancelledError
        if low <= offset and (high is None or offset < high):
            digests.extend(hashlib.sha256(chunk).digest())
        yield offset, chunk


def unpack(log: Log, folder: str, piece_bytes: int, stop: Event | None = None) -> Scan:
    """`scan` for a whole log that cannot be cut. It also saves the rows in `folder`, as pieces of about this size."""
    digests, chunks = bytearray(), lines.chunks(log.source)
    with closing(ahead(iter(lambda: list(islice(chunks, _CHUNKS_AHEAD)), []))) as inflated:  # on a thread of its own
        blocks = _line_blocks(Piece(log), _digested(chain.from_iterable(inflated), digests, 0, None, stop))
        saved = tuple(unpacked.save(blocks, folder, piece_bytes))
    return Scan(0, 0, sum(file.rows for file in saved), sum(file.lines for file in saved), bytes(digests), saved)


def scan(piece: Piece, stop: Event | None = None) -> Scan:
    """Count a piece's rows and digest its bytes, without parsing them. Setting `stop` makes it give up."""
    source, digests = piece.log.source, bytearray()
    low, high = piece.start, piece.stop
    if source.groups:  # any share of the bytes will do, so long as each has one owner
        low, high = source.size * low // len(source.groups), high and source.size * high // len(source.groups)
    content = _digested(lines.chunks(source, max(low - 1, 0)), digests, low, high, stop)
    if source.groups is None:
        found = [(s.start, s.stop, len(s.rows), s.count) for s in _line_blocks(_in_small_blocks(piece), content)]
        starts, stops, rows, counts = zip(*found or [(source.start, source.start, 0, 0)], strict=True)
        result = Scan(starts[0], stops[-1], sum(rows), sum(counts), b"")
    else:
        groups = range(len(source.groups))[piece.start : piece.stop]
        with tables.opened(source) as table:
            count = table.count(groups)
        result = Scan(groups.start, groups.stop, count, count, b"")
    for offset, chunk in content:
        if high is not None and offset + len(chunk) >= high:
            break
    return replace(result, digests=bytes(digests))


def settle(pieces: Sequence[Piece], scans: Sequence[Scan], first_row: int = 0) -> tuple[list[Piece], int, str]:
    """One log's pieces, numbered from `first_row` and cut exactly between rows; its rows; and its digest."""
    exact = [scans[0]]
    for piece, found in zip(pieces[1:], scans[1:], strict=True):
        start = exact[-1].stop
        if found.start != start:  # the cut fell inside a quoted value with line breaks, which a task alone cannot know
            swallowed = piece.stop is not None and start >= piece.stop
            found = Scan(start, start, 0, 0, b"") if swallowed else scan(replace(piece, start=start))
        exact.append(found)
    settled, rows, above = [], 0, 0
    for piece, found in zip(pieces, exact, strict=True):
        start = found.start if piece.start else 0
        for file in found.files:
            settled.append(Piece(piece.log, 0, None, first_row + rows, above, file.rows, file.path))
            rows, above = rows + file.rows, above + file.lines
        if not found.files:
            settled.append(Piece(piece.log, start, piece.stop and found.stop, first_row + rows, above, found.rows))
            rows, above = rows + found.rows, above + found.lines
    return settled, rows, digest(scans, pieces[0].log.partitions)


def digest(scans: Sequence[Scan], partitions: Sequence[tuple[str, str | None]]) -> str:
    """Of a log's content. The partition columns that are read are part of it."""
    values = json.dumps(partitions).encode() if partitions else b""
    return hashlib.sha256(b"".join(found.digests for found in scans) + values).hexdigest()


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
        bad, reasons = self.verdicts.rejected()
        texts = self.texts(bad) if len(bad) else reasons
        columns = [pa.repeat(self.log.path, len(bad)), self.lines[bad], bad + self.first_row, reasons, texts]
        return pa.record_batch(columns, schema=REJECTED)


def raw(piece: Piece) -> Iterator[RawRows]:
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


def read(piece: Piece) -> Iterator[Block]:
    """The same rows, with the recipe applied. Every row is either kept or rejected."""
    for rows in raw(piece):
        log, verdicts, parsed = rows.log, rows.verdicts, rows.verdicts.kept
        table = convert(rows.columns, log, verdicts, rows.first_row)
        kept = np.arange(len(parsed)) if len(table) == len(parsed) else np.searchsorted(parsed, verdicts.kept)
        table = decimals.check(table, log, rows.columns, kept, rows.lines, verdicts)
        yield Block(table, rows.rejected())


def _stored_names(log: Log) -> dict[str, str]:
    """Each column that is read, with its name in a typed log or in JSON."""
    stored = log.stored
    if not stored:
        with tables.opened(log.source) as table:
            stored = table.empty().schema.names
    return {name: own for name, own in zip(log.columns, stored, strict=True) if name}


def _text_rows(piece: Piece) -> Iterator[RawRows]:
    log, source = piece.log, piece.log.source
    row, line = piece.first_row, source.first_line + piece.lines_above
    chunks = lines.chunks(source, max(piece.start - 1, 0))
    for found in unpacked.load(piece.unpacked) if piece.unpacked else _line_blocks(piece, chunks):
        if len(found.rows) and source.json is not None:
            yield from _json_rows(log, found.rows, row, found.numbers + line)
        elif len(found.rows):
            verdicts = Verdicts(len(found.rows))
            columns = dict(text.parse(found, log, verdicts))
            yield RawRows(log, columns, verdicts, row, found.numbers + line, partial(_lines_at, found.rows))
        row, line = row + len(found.rows), line + found.count


def _lines_at(rows: pa.BinaryArray, places: NDArray[np.int64]) -> pa.StringArray:
    return text.readable(rows.take(places))


def _json_rows(log: Log, rows: pa.BinaryArray, row: int, numbers: NDArray[np.int64]) -> Iterator[RawRows]:
    names, sampled, start = _stored_names(log), log.source.json, 0
    assert sampled is not None
    schema = pa.schema([sampled.field(name) for name in typed.holders(list(names.values()), sampled.names)])
    for batch, bad in json_lines.batches(rows, schema):
        verdicts, stop = Verdicts(len(bad)), start + len(bad)
        verdicts.reject(bad, "not one whole JSON object in UTF-8")
        columns = typed.plain(batch, names, log.singles, verdicts, strict=True)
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
        columns = typed.plain(batch, names, log.singles, verdicts)
        yield RawRows(log, columns, verdicts, row, np.arange(len(batch)) + line, partial(_cells_at, batch, own))
        row, line = row + len(batch), line + len(batch)
