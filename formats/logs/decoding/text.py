"""Splits rows of delimited text into columns, by `delimited`'s kernels or, where there are quotes, by Arrow's reader.

Many rows are parsed at once. Only if that fails is each row checked.
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from ctrmill.formats.core.columns.arrays import string_content, string_offsets
from ctrmill.formats.features import cells
from ctrmill.formats.features.strings import unwrap
from ctrmill.formats.logs.decoding.verdicts import Verdicts
from ctrmill.formats.logs.opening import delimited
from ctrmill.formats.logs.opening.lines import QUOTED, Lines, escaped
from ctrmill.formats.logs.opening.log import Log, LogFile

_PARSE_BYTES = 512 << 10  # Arrow walks what it has parsed once for each column, so that should fit the cache
_BROKEN = 'a quote is not closed at the end of its value (pass --quotes backslash if \\" means one, or --quotes no)'
UTF8 = (
    r"^(?:[\x00-\x7f]|(?:[\xc2-\xdf]|\xe0[\xa0-\xbf]|\xed[\x80-\x9f]|(?:[\xe1-\xec\xee\xef]"
    r"|\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf])[\x80-\xbf])*$"
)


def parse(lines: Lines, log: Log, verdicts: Verdicts) -> dict[str, cells.Column]:
    """The columns of the well-formed rows. The other rows are rejected in `verdicts`."""
    source, rows = log.source, lines.rows
    verdicts.reject(lines.broken, _BROKEN)
    rows = rows.filter(~lines.broken) if lines.broken.any() else rows
    if (bad := not_utf8(rows)).any():
        verdicts.reject(bad, "not UTF-8 (name the encoding with --encoding)")
        rows = rows.filter(~bad)
    if source.format == "words":
        return {log.columns[0]: pc.ascii_split_whitespace(rows.cast(pa.string()))}
    types = {name: pa.float64() if name in log.floats else pa.string() for name in log.columns if name}
    with suppress(pa.ArrowInvalid):
        return _read(rows, log, types)
    rows = _well_formed(rows, source, len(log.columns), verdicts)
    with suppress(pa.ArrowInvalid):
        return _read(rows, log, types)
    return _read(rows, log, dict.fromkeys(types, pa.string()))


def readable(rows: pa.BinaryArray) -> pa.StringArray:
    """Rows for people to read: no line ends, and ? for the bytes outside ASCII in a row that is not UTF-8."""
    if (bad := not_utf8(rows)).any():
        rows = pc.if_else(bad, pc.replace_substring_regex(rows, r"[\x80-\xff]", "?"), rows)
    return pc.ascii_rtrim(rows.cast(pa.string()), "\r\n")


def not_utf8(rows: pa.BinaryArray) -> NDArray[np.bool_]:
    """A mask of the rows that are not valid UTF-8."""
    try:
        if len(rows) and np.frombuffer(string_content(rows), np.uint8).max() >= 0x80:
            rows.cast(pa.string())
    except pa.ArrowInvalid:
        return ~cells.matches(rows, UTF8)
    return np.zeros(len(rows), bool)


def _read(rows: pa.BinaryArray, log: Log, types: dict[str, pa.DataType]) -> dict[str, cells.Column]:
    if not len(rows):
        return {name: pa.array([], kind) for name, kind in types.items()}
    source = log.source
    if not (source.quoted and delimited.contains(unwrap(rows)[1], b'"')):
        wanted = [log.columns.index(name) for name in types]
        return dict(zip(types, delimited.columns(rows, source.separator, len(log.columns), wanted), strict=True))
    block_size = max(_PARSE_BYTES, 2 * int(np.diff(string_offsets(rows)).max()))
    table = csv.read_csv(
        pa.BufferReader(string_content(rows)),
        csv.ReadOptions(use_threads=False, block_size=block_size, column_names=log.columns),
        csv.ParseOptions(
            delimiter=source.separator, quote_char=source.quoted and '"', newlines_in_values=source.quoted
        ),
        csv.ConvertOptions(check_utf8=False, column_types=types, include_columns=list(types), null_values=cells.NULLS),
    )
    if len(table) != len(rows):  # Arrow also ends a row at a lone carriage return
        raise pa.ArrowInvalid("the rows are not those that were counted")
    return dict(zip(types, table.columns, strict=True))


def _well_formed(rows: pa.BinaryArray, source: LogFile, width: int, verdicts: Verdicts) -> pa.BinaryArray:
    """Reject the rows with a stray carriage return, or with other than `width` cells after any --pad-rows."""
    bare = rows
    if source.quoted:
        bare = pc.replace_substring_regex(rows, f"(^|{escaped(source.separator)}){QUOTED}", r"\1_")
    widths = _widths(bare, source.separator)
    if (np.frombuffer(string_content(bare), np.uint8) == 13).any():
        bad = cells.matches(bare, r"\r[^\r\n]")
        verdicts.reject(bad, "a carriage return stands inside the row, outside quotes")
        rows, widths = rows.filter(~bad), widths[~bad]
    if source.reading.pad_rows:
        padding = pc.binary_repeat(source.separator, np.maximum(width - widths, 0))
        padded = pc.binary_join_element_wise(pc.ascii_rtrim(rows.view(pa.string()), "\r\n"), padding, "\n", "")
        rows, widths = padded.view(pa.binary()), np.maximum(widths, width)
    bad = widths != width
    found = np.unique(widths[bad])
    hint = " (if empty cells were trimmed from its end, pass --pad-rows)"
    reasons = [f"{count} fields, not {width}{hint * (width / 2 < count < width)}" for count in found.tolist()]
    verdicts.reject(bad, lambda first: pa.array(reasons, pa.string()).take(np.searchsorted(found, widths[bad][:first])))
    return rows.filter(~bad) if bad.any() else rows


def _widths(rows: pa.BinaryArray, separator: str) -> NDArray[np.int32]:
    bounds = string_offsets(rows)
    marks = np.frombuffer(string_content(rows), np.uint8) == ord(separator)
    return np.asarray(np.add.reduceat(marks.view(np.uint8), bounds[:-1] - bounds[0], dtype=np.int32) + 1)
