"""Splits a text log into rows. Counting and parsing both start here, so they agree on what a row is.

A row is a line, or several where a quoted value holds line breaks. Blank lines and repeated headers are not rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Bytes, allocate, join_bytes, string_offsets
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.cells import matches
from ctrmill.formats.logs.opening import containers, delimited
from ctrmill.formats.logs.opening.log import LogFile
from ctrmill.formats.records.codecs.base import check_blank_lines

CHUNK_BYTES = 1 << 20
BLOCK_BYTES = 16 << 20
MAX_ROW_BYTES = 8 << 20
MAX_BLOCK_LINES = 1 << 21  # a row costs far more memory than a very short line has bytes
_USUAL_ROW_BYTES = 1 << 16

QUOTED = '"(?:[^"]|"")*"'


@dataclass(frozen=True)
class Lines:
    """A block of text, split into rows."""

    rows: pa.BinaryArray  # each with its line end
    line_numbers: NDArray[np.int64]  # the line that each row starts on, from 0 at `start`
    broken: NDArray[np.bool_]  # rows whose quotes do not pair up
    count: int  # lines of every kind
    start: int  # offsets in the text
    stop: int


def escaped(mark: str) -> str:
    """A character as RE2 matches it literally."""
    return f"\\x{ord(mark):02x}"


def chunks(source: LogFile, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yield a log's bytes in chunks, each with its offset, from the chunk that holds `start`.

    Text comes unpacked, in UTF-8, and with newlines for line ends. A typed log comes as it is stored.
    """
    offset, text = start - start % CHUNK_BYTES, source.groups is None
    with containers.unpacked(source.path, source.packing if text else ()) as stream:
        if offset:
            stream.seek(min(offset, source.size))
        try:
            if source.reading.encoding and text:
                stream = pa.transcoding_input_stream(stream, source.reading.encoding, "utf-8")
            while chunk := stream.read(CHUNK_BYTES):
                yield offset, chunk if source.newline == b"\n" else chunk.replace(source.newline, b"\n")
                offset += len(chunk)
        except UnicodeError as error:
            raise DataError(f"{source.path} is not {source.reading.encoding}: {error}. Check --encoding.") from None


def blocks(source: LogFile, text: Iterator[tuple[int, bytes]], start: int, stop: int | None) -> Iterator[Lines]:
    """The rows from the first line that starts at or after `start`, to the last row that starts before `stop`."""
    aligned = start <= source.start
    position = source.start if aligned else start - 1
    data, final = np.empty(0, np.uint8), False
    most = source.block_bytes or BLOCK_BYTES
    while not final and not (aligned and stop is not None and position >= stop):
        wanted = most if stop is None else min(most, stop - position)
        room = allocate(max(wanted, len(data)) + CHUNK_BYTES, np.uint8)
        room[: len(data)], size = data, len(data)
        for offset, chunk in text:
            new = np.frombuffer(chunk, np.uint8)[max(position - offset, 0) :]
            room[size : size + len(new)], size = new, size + len(new)
            if len(new) and size >= wanted:
                break
        else:
            final = True
        data = room[:size]
        if not aligned:
            near = delimited.line_ends(data[:_USUAL_ROW_BYTES])
            ends = near if len(near) else delimited.line_ends(data)
            skipped = int(ends[0]) if len(ends) else len(data) * final
            aligned, position, data = skipped > 0 or final, position + skipped, data[skipped:]
        lines = split(source, data, position, stop, final)
        final &= lines.stop == position + len(data)  # or else the block was cut at `MAX_BLOCK_LINES`, or at `stop`
        if aligned:
            yield lines
        data, position = data[lines.stop - position :], lines.stop


def split(source: LogFile, content: bytes | Bytes, start: int, stop: int | None, final: bool) -> Lines:
    """Split `content`, the text from offset `start`, into rows that start before `stop`.

    A last row that is not whole is left over, unless the text is `final`.
    """
    data = np.frombuffer(content, np.uint8)
    ends = delimited.line_ends(data)
    if len(ends) > MAX_BLOCK_LINES:
        ends, data, final = ends[:MAX_BLOCK_LINES], data[: ends[MAX_BLOCK_LINES - 1]], False
    if (lengths := np.diff(ends, prepend=0, append=len(data))).max() > MAX_ROW_BYTES:
        place = start + lengths[: lengths.argmax()].sum()
        raise DataError(
            f"{source.path} has a line of over {MAX_ROW_BYTES >> 20} MB, the limit, at byte {place:,}. "
            "Check that it is delimited text, with one row a line."
        )
    if final and len(data) and data[-1] != ord("\n"):
        ends = np.append(ends, len(data))
    bounds = np.concatenate([[0], ends]).astype(np.int32)
    lines = join_bytes(data, bounds)
    if _among(_first_bytes(lines), b"\xef\r").any():  # byte-order marks, also of joined files, and stray returns
        lines = pc.replace_substring_regex(lines, r"^(?:\r*\xef\xbb\xbf)*(?:\r+([^\r\n]))?", r"\1")
    firsts, broken = np.arange(len(lines) + 1), np.zeros(len(lines), bool)
    backslashed = source.reading.quotes == "backslash" and source.json is None and delimited.contains(data, b"\\")
    if backslashed:
        lines = pc.replace_substring_regex(lines, r'(\\\\)|\\(")', r"\1\2\2")  # \" becomes "", unless it ends \\"
    if quotes := source.quoted and delimited.contains(data, b'"'):
        firsts, broken = _pair_quotes(lines, source.separator, bounds, final)
    if stop is not None:
        firsts = firsts[: np.searchsorted(bounds[firsts], stop - start) + 1]
    rows = join_bytes(lines.buffers()[2], string_offsets(lines)[firsts])
    if quotes and source.separator != " " and b' "' in data.tobytes():  # Arrow would take such a quote for text
        rows = pc.replace_substring_regex(rows, f"(^|{escaped(source.separator)}) *({QUOTED})", r"\1\2")
    if backslashed:
        rows = _single_backslashes(rows)
    count, firsts = int(firsts[-1]), firsts[:-1]
    if (skipped := _not_rows(rows, source)).any():
        check_blank_lines(source.path, int(skipped.sum()))
        rows, firsts = rows.filter(~skipped), firsts[~skipped]
    return Lines(rows, firsts, broken[firsts], count, start, start + int(bounds[count]))


def _single_backslashes(rows: pa.BinaryArray) -> pa.BinaryArray:
    """Turn doubled backslashes into single ones, inside quotes only. Arrow's own escape would hold outside too."""
    cut = pc.split_pattern(rows, b'"')
    starts, segments = np.asarray(cut.offsets), cut.values
    inside = (np.arange(len(segments)) - np.repeat(starts[:-1], np.diff(starts))) % 2 == 1
    segments = pc.if_else(inside, pc.replace_substring(segments, b"\\\\", b"\\"), segments)
    return pc.binary_join(pa.ListArray.from_arrays(starts, segments), pa.scalar(b'"'))


def _first_bytes(rows: pa.BinaryArray) -> Bytes:
    """The first byte of each row. An empty row gets any."""
    data = np.frombuffer(rows.buffers()[2], np.uint8)
    return data.take(string_offsets(rows)[:-1], mode="clip") if len(data) else np.zeros(len(rows), np.uint8)


def _among(found: Bytes, any_of: bytes) -> NDArray[np.bool_]:
    wanted = np.zeros(256, bool)
    wanted[list(any_of)] = True
    return wanted.take(found)


def _not_rows(rows: pa.BinaryArray, source: LogFile) -> NDArray[np.bool_]:
    """A mask of the blank lines, which may hold separators and empty quotes, and of the repeats of the header."""
    blank, lengths = source.separator + ' \t\r\n\x1a"', np.diff(string_offsets(rows))
    heads = _first_bytes(rows)
    suspects = _among(heads, source.header[:1]) & (np.abs(lengths - len(source.header)) <= 2)
    suspects |= _among(heads, blank.encode()) | (lengths == 0)
    if suspects.any():
        found = rows.filter(suspects)
        skipped = matches(found, rf'^(?:[{escaped(source.separator)} \t\r\n\x1a]|"")*$')
        for end in (b"", b"\n", b"\r\n"):
            skipped |= np.asarray(pc.equal(found, source.header + end))
        suspects[suspects] = skipped
    return np.asarray(suspects)


def _pair_quotes(
    lines: pa.BinaryArray, separator: str, bounds: NDArray[np.int32], final: bool
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Join lines into rows where a quoted value holds line breaks.

    Returns the index of each row's first line, followed by that of the first line left over; and a mask of the lines
    whose quotes are broken.
    A quote that is never properly closed spoils its own line alone, and does not swallow those that follow.
    """
    mark, pad = escaped(separator), "" if separator == " " else " *"
    cell = rf'{pad}(?:{QUOTED}{pad}|[^" {mark}][^{mark}]*|)'
    closes, opens = rf"^{cell}(?:{mark}{cell})*\r*\n?$", rf'^(?:{cell}{mark})*{pad}"(?:[^"]|"")*$'
    broken = ~matches(lines, closes)
    starts = np.ones(len(lines) + 1, bool)
    openers = np.flatnonzero(broken)[matches(lines.filter(broken), opens)]
    if len(openers):
        inside = pc.binary_join_element_wise(b'"', lines, b"")  # each line, as it reads within a quoted value
        exits = np.append(np.flatnonzero(~matches(inside, opens)), len(lines))
        lasts = exits[np.searchsorted(exits, openers, "right")]
        near = bounds[np.minimum(lasts + 1, len(lines))] - bounds[openers] <= MAX_ROW_BYTES
        near &= lasts - openers < MAX_BLOCK_LINES // 2  # so that a block always ends some row
        closed = near & np.append(matches(inside, closes), not final)[lasts]
        openers, lasts = openers[closed], lasts[closed]
        chosen, following, at = np.zeros(len(openers), bool), np.searchsorted(openers, lasts, "right").tolist(), 0
        while at < len(openers):  # a line inside one row cannot open another, and only a walk can tell which those are
            chosen[at], at = True, following[at]
        depth = np.zeros(len(lines) + 2, np.int64)
        depth[openers[chosen] + 1] += 1
        depth[lasts[chosen] + 1] -= 1
        starts = np.cumsum(depth)[:-1] == 0
        broken[openers[chosen]] = False
    return np.flatnonzero(starts), broken
