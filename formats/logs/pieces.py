"""A log in pieces that tasks read alone: `cut`, then `scan` each, `settle` them, and `read` each.

Rows, their numbers and the log's digest are the same wherever it is cut.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from threading import Event

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core import files
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import REJECTED, Block
from ctrmill.formats.logs import decimals, lines, plain_text, text, unpacked
from ctrmill.formats.logs.log import Log
from ctrmill.formats.logs.rows import Verdicts, convert
from ctrmill.formats.records.codecs import parquet
from ctrmill.formats.records.codecs.streams import ahead

PIECE_BYTES = 64 << 20
BLOCK_CELLS = 1 << 22  # of Parquet
_CHUNKS_AHEAD = 32  # enough to keep inflating while a file is flushed or uploaded


@dataclass(frozen=True)
class Piece:
    """The rows that start in a range of bytes, or of Parquet's row groups. `Piece(log)` is the whole log."""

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
    if source.groups is not None:
        before = np.cumsum((0, *source.groups[:-1])) // piece_bytes
        starts = np.flatnonzero(np.diff(before, prepend=-1)).tolist()
    else:
        starts = list(range(0, source.size, piece_bytes)) if source.size and not source.is_stream else [0]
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
        with files.open_input(source.path) as file, parquet.opened(file, source.path) as stored:
            count = sum(stored.metadata.row_group(group).num_rows for group in groups)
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
    return settled, rows, hashlib.sha256(b"".join(found.digests for found in scans)).hexdigest()


def read(piece: Piece) -> Iterator[Block]:
    """The piece's rows in order, in blocks of bounded size. Every row is either kept or rejected."""
    count = 0
    if piece.rows != 0:
        for block in _text_blocks(piece) if piece.log.source.groups is None else _parquet_blocks(piece):
            count += len(block) + len(block.rejected)
            yield block
    if piece.rows not in (None, count):
        raise DataError(f"{piece.log.path} changed while it was being read. Wait until it is whole, and run again.")


def _kept(
    log: Log, columns: Mapping[str, cells.Column], verdicts: Verdicts, row: int, line_numbers: NDArray[np.int64]
) -> pa.RecordBatch:
    """The table of a `Block`, from the columns of the rows that `verdicts` has kept so far."""
    parsed = verdicts.kept
    table = convert(columns, log, verdicts, row)
    kept = np.arange(len(parsed)) if len(table) == len(parsed) else np.searchsorted(parsed, verdicts.kept)
    decimals.check(Block(table), log, columns, kept, line_numbers[verdicts.kept])
    return table


def _rejected(log: Log, *columns: pa.Array) -> pa.RecordBatch:
    return pa.record_batch([pa.repeat(log.path, len(columns[0])), *columns], schema=REJECTED)


def _text_blocks(piece: Piece) -> Iterator[Block]:
    log, source = piece.log, piece.log.source
    row, line = piece.first_row, source.first_line + piece.lines_above
    chunks = lines.chunks(source, max(piece.start - 1, 0))
    for found in unpacked.load(piece.unpacked) if piece.unpacked else _line_blocks(piece, chunks):
        if len(found.rows):
            verdicts, numbers = Verdicts(len(found.rows)), found.numbers + line
            table = _kept(log, text.parse(found, log, verdicts), verdicts, row, numbers)
            bad, reasons = verdicts.rejected()
            yield Block(table, _rejected(log, numbers[bad], bad + row, reasons, text.readable(found.rows.take(bad))))
        row, line = row + len(found.rows), line + found.count


def _plain(column: pa.Array) -> pa.Array:
    """A stored dictionary may hold nulls, and all the values of a much larger file."""
    return cells.text(column) if pa.types.is_dictionary(column.type) else column


def _parquet_blocks(piece: Piece) -> Iterator[Block]:
    log, row, line = piece.log, piece.first_row, piece.lines_above + 1
    with files.open_input(log.path) as file, parquet.opened(file, log.path, lines.CHUNK_BYTES) as stored:
        names = {name: own for name, own in zip(log.columns, stored.schema_arrow.names, strict=True) if name}
        groups = list(range(stored.num_row_groups)[piece.start : piece.stop])
        size = min(BLOCK_CELLS // len(names), 1 << 17)
        for batch in stored.iter_batches(size, groups, list(names.values()), use_threads=False):
            verdicts, numbers = Verdicts(len(batch)), np.arange(len(batch)) + line
            table = _kept(log, {name: _plain(batch[own]) for name, own in names.items()}, verdicts, row, numbers)
            bad, reasons = verdicts.rejected()
            shown = pc.binary_join_element_wise(*map(cells.shown, batch.take(bad).columns), "\t")
            yield Block(table, _rejected(log, numbers[bad], bad + row, reasons, shown))
            row, line = row + len(batch), line + len(batch)
