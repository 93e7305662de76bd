"""Divides a log into pieces that tasks read in parallel: `cut` it, `scan` each piece, and `finalize` them together.

Rows, their numbers and the log's digest are the same wherever it is cut.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from itertools import chain, islice
from threading import Event

import numpy as np

from ctrmill.formats.core.compute.threads import Prefetch
from ctrmill.formats.logs.decoding import typed_files
from ctrmill.formats.logs.opening import lines, plain_text, unpacked
from ctrmill.formats.logs.opening.log import Log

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
    elif source.size and not (source.is_stream or source.packing):
        starts = list(range(0, source.size, piece_bytes))
    else:
        starts = [0]
    return [Piece(log, start, stop) for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def line_blocks(piece: Piece, content: Iterator[tuple[int, bytes]]) -> Iterator[lines.Lines]:
    """The rows of a piece of text, in blocks. `content` is from `lines.chunks`."""
    cutter = plain_text.blocks if piece.log.source.format == "words" else lines.blocks
    return cutter(piece.log.source, content, piece.start, piece.stop)


def _in_small_blocks(piece: Piece) -> Piece:
    """The same piece, read in blocks that fit the processor's cache, where counting rows is fastest."""
    source = replace(piece.log.source, block_bytes=min(lines.BLOCK_BYTES, 2 * lines.CHUNK_BYTES))
    return replace(piece, log=replace(piece.log, source=source))


def _digested(
    content: Iterator[tuple[int, bytes]], digests: bytearray, low: int, high: int | None, stop: Event | None
) -> Iterator[tuple[int, bytes]]:
    """Pass the chunks on. The digests of those that start from `low` to before `high` are added to `digests`."""
    for offset, chunk in content:
        if stop and stop.is_set():
            raise CancelledError
        if low <= offset and (high is None or offset < high):
            digests.extend(hashlib.sha256(chunk).digest())
        yield offset, chunk


def unpack(log: Log, folder: str, piece_bytes: int, stop: Event | None = None) -> Scan:
    """`scan` for a whole log that cannot be cut. It also saves the rows in `folder`, as pieces of about this size."""
    digests, chunks = bytearray(), lines.chunks(log.source)
    with Prefetch(iter(lambda: list(islice(chunks, _CHUNKS_AHEAD)), []), 1) as inflated:  # on a thread of its own
        blocks = line_blocks(Piece(log), _digested(chain.from_iterable(inflated), digests, 0, None, stop))
        saved = tuple(unpacked.save(blocks, folder, piece_bytes))
    return Scan(0, 0, sum(file.rows for file in saved), sum(file.lines for file in saved), bytes(digests), saved)


def scan(piece: Piece, stop: Event | None = None) -> Scan:
    """Count a piece's rows and digest its bytes, without parsing them. Setting `stop` makes it give up."""
    source, digests = piece.log.source, bytearray()
    low, high = piece.start, piece.stop
    if source.table_file and not low:
        digests.extend(source.table_file.digest())
    if source.groups:  # any share of the bytes will do, so long as each has one owner
        low, high = source.size * low // len(source.groups), high and source.size * high // len(source.groups)
    content = _digested(lines.chunks(source, max(low - 1, 0)), digests, low, high, stop)
    if source.groups is None:
        found = [(s.start, s.stop, len(s.rows), s.count) for s in line_blocks(_in_small_blocks(piece), content)]
        starts, stops, rows, counts = zip(*found or [(source.start, source.start, 0, 0)], strict=True)
        result = Scan(starts[0], stops[-1], sum(rows), sum(counts), b"")
    else:
        groups = range(len(source.groups))[piece.start : piece.stop]
        with typed_files.opened(source) as table:
            count = table.count(groups)
        result = Scan(groups.start, groups.stop, count, count, b"")
    for offset, chunk in content:
        if high is not None and offset + len(chunk) >= high:
            break
    return replace(result, digests=bytes(digests))


def finalize(pieces: Sequence[Piece], scans: Sequence[Scan], first_row: int = 0) -> tuple[list[Piece], int, str]:
    """Join the scans of one log's pieces. Returns the pieces, the log's number of rows, and its digest.

    The pieces are now cut exactly between rows, and their rows are numbered from `first_row`.
    """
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
    """The digest of a log's content, which includes the partition columns that are read."""
    values = json.dumps(partitions).encode() if partitions else b""
    return hashlib.sha256(b"".join(found.digests for found in scans) + values).hexdigest()
