"""Reads a log's first rows, and fills in the `LogFile` that says how to read the rest."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import MAX_COLUMNS
from ctrmill.formats.logs.decoding import common_types, json_lines, text, typed, typed_files
from ctrmill.formats.logs.detecting import layout
from ctrmill.formats.logs.detecting.layout import MAX_TITLE_LINES, IsHeader, Row
from ctrmill.formats.logs.finding.table_file import Found
from ctrmill.formats.logs.opening import frames, lines
from ctrmill.formats.logs.opening.log import ENOUGH_ROWS, LogFile, Reading

_JSON_OBJECT = r'\s*\{\s*["}]'
# Other text that is no table, by how it starts.
_NOT_READ = {
    "JSON, but not one object a line. Save it as JSON Lines (pandas's lines=True, `jq -c '.[]'`)": r'\s*(\[\s*)?\{\s*"',
    "XML or a web page, which is not read. Give the log itself, or save it as CSV": r"(?i)\s*<(\?xml|!doctype|html)\b",
}


@dataclass(frozen=True)
class Sample:
    """A log's first rows: `rows` of cells for delimited text, or else a `table`, whose names are the header."""

    source: LogFile
    header: Row | None
    rows: list[Row]
    line_numbers: list[int]
    table: pa.RecordBatch | None = None

    @cached_property
    def width(self) -> int:
        """The commonest number of cells in a row."""
        widths = Counter(map(len, self.rows))
        return max(widths, key=lambda width: (widths[width], width), default=len(self.header or ()))

    def inner_names(self, wanted: Collection[str]) -> list[str]:
        """The names that reach inside its columns: see `typed.inner_names`."""
        return [] if self.table is None else list(typed.inner_names(self.table, wanted))

    @cached_property
    def _cells(self) -> tuple[pa.StringArray, NDArray[np.int64]]:
        """The trimmed cells of all `rows` end to end, and then an empty one; and the offset of each row."""
        offsets = arrays.offsets_of(np.array(list(map(len, self.rows)), np.int64))
        return cells.trimmed(pa.array([*chain.from_iterable(self.rows), ""], pa.string())), offsets

    def column(self, index: int) -> pa.StringArray:
        """One column as trimmed text."""
        if self.table is not None:
            return cells.trimmed(typed.texts(typed.column(self.table, self.table.schema.names[index])))
        values, offsets = self._cells
        return values.take(np.where(offsets[:-1] + index < offsets[1:], offsets[:-1] + index, offsets[-1]))

    def only(self, widths: range) -> "Sample":
        """This sample, without the rows of delimited text that have another number of cells."""
        if len(kept := [index for index, row in enumerate(self.rows) if len(row) in widths]) == len(self.rows):
            return self
        return replace(self, rows=[self.rows[at] for at in kept], line_numbers=[self.line_numbers[at] for at in kept])

    def with_fields(self, fields: pa.Schema) -> "Sample":
        """This sample of JSON or records, with the columns and members that other rows have. They are null here."""
        if self.table is None or not fields:
            return self
        rows, own = len(self.table), dict(zip(self.table.schema.names, self.table.columns, strict=True))
        schema, source = common_types.common_schema(self.table.schema, fields), self.source
        if source.json is not None:
            source = replace(source, json=schema)
            changed = (each for each in schema if each.name in own and own[each.name].type != each.type)
            own |= {each.name: _widened(own[each.name], each.type) for each in changed}
        table = arrays.batch_of([own.get(each.name, pa.nulls(rows, each.type)) for each in schema], schema.names, rows)
        return replace(self, source=source, header=schema.names, table=table)

    def refuse_sparse(self) -> None:
        """Raise a `DataError` that names the format, if the text is in one such as LIBSVM."""
        texts = [] if self.source.reading.separator else [self.source.separator.join(row) for row in self.rows[:100]]
        if sparse := layout.sparse_format(texts):
            raise DataError(
                f"{self.source.path} is in the format of {sparse}, which is not read. Save it with one column "
                "for each field; or, to take its cells as they stand, pass --separator ' '."
            )


def _widened(column: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return common_types.conformed(column, kind)
    except pa.ArrowException:  # it holds single values here and objects elsewhere, or the reverse
        return pa.nulls(len(column), kind)


def take_sample(
    log: Found | frames.Frame, reading: Reading, count: int, is_header: IsHeader, plain: bool = False
) -> Sample:
    """Read about `count` rows. In text, a line near the top that `is_header` is the header, and those above a title.

    `plain` text has no columns, so none of its rows is returned. A file that is no table raises a `DataError`.
    """
    source = LogFile.of(log.head(count) if isinstance(log, frames.Frame) else log, reading)
    if source.format != "text":
        return _typed(source, count)
    data, final = _head(source, count + 2 * MAX_TITLE_LINES)
    if b"\r" in data and b"\n" not in data:
        source, data = replace(source, newline=b"\r"), data.replace(b"\r", b"\n")
    if plain:  # its lines may be of any length
        data, final = data[: 1 << 16].rstrip(bytes(range(128, 256))), True
    top = lines.split(replace(source, separator=" "), data, 0, None, final)
    texts = [line.decode(errors="replace") for line in top.rows[: max(count, 100)].to_pylist()]
    garbled = text.not_utf8(top.rows)
    if b"\0" in data[:4] or garbled[:1].any() or garbled.sum() >= ENOUGH_ROWS:
        raise DataError(f"{log} is not UTF-8 text. Save it as UTF-8, or pass --encoding, as in cp1252 or utf-16.")
    if plain:
        if texts and re.match(r'\s*\[?\s*\{\s*"', texts[0]):
            raise DataError(f"{log} is JSON, and the recipe is for plain text. Save the text alone.")
        return Sample(replace(source, format="words"), None, [], [])
    if not (texts or final):
        raise DataError(f"{log} starts with over {count} blank lines, so its columns cannot be told. Remove them.")
    if 2 * sum(bool(re.match(_JSON_OBJECT, line)) for line in texts) > len(texts) and (
        found := _json(source, top, count)
    ):
        return found
    for what, start in _NOT_READ.items():
        if re.match(start, "".join(texts[:3])):
            raise DataError(f"{log} is {what}.")
    rows_at = partial(_whole_rows, source, texts[:100])
    separator = reading.separator or layout.guess_separator(texts[:100], rows_at, is_header)
    source = replace(source, separator=separator, quoted=layout.guess_quoted(texts, separator, reading))
    return _below_header(source, data, final, count, is_header)


def _whole_rows(source: LogFile, texts: list[str], separator: str) -> list[Row]:
    """Split lines into cells at a separator that is being tried. A quoted value may span several lines."""
    if (quoted := separator != "\t") and any('"' in line and separator in line for line in texts):
        found = lines.split(replace(source, separator=separator, quoted=True), "".join(texts).encode(), 0, None, True)
        texts = [row.decode() for row in found.rows.to_pylist()]
    return [layout.split(line, separator, quoted) for line in texts]


def _head(source: LogFile, count: int) -> tuple[bytes, bool]:
    """The text of about `count` lines, and whether it is all there is."""
    data = b""
    for _, chunk in lines.chunks(source):
        data += chunk
        end = b"\n" if b"\n" in data else b"\r"
        if found := re.match(b"(?:[^%b]*+%b){%d}+" % (end, end, count), data):
            return found[0], False
        if len(data) > 2 * lines.MAX_ROW_BYTES:
            return data, False
    return data, True


def _below_header(source: LogFile, data: bytes, final: bool, count: int, is_header: IsHeader) -> Sample:
    """Split the head of delimited text into cells, find any header, and sample the rows below it."""
    found = lines.split(source, data, 0, None, final)
    if not source.reading.quotes and (escapes := found.broken & cells.matches(found.rows, r'\\"')).any():
        raise DataError(
            f'{source.path}, line {found.line_numbers[escapes][0] + 1}: a quoted value holds \\". If that stands for a '
            "quote, as in Spark's CSV, pass --quotes backslash; to set such lines aside, --quotes yes."
        )
    texts = found.rows[: count + MAX_TITLE_LINES].to_pylist()
    rows = [layout.split(row.decode(errors="replace"), source.separator, source.quoted) for row in texts]
    if max(map(len, rows), default=0) > MAX_COLUMNS:
        raise DataError(f"{source.path} has over {MAX_COLUMNS:,} columns, the limit. Check --separator.")
    numbers = (found.line_numbers[: len(rows)] + 1).tolist()
    sample = Sample(source, None, rows, numbers)
    if (at := layout.find_header(rows, sample.width, source.reading.header, is_header)) is None:
        return sample
    taken = numbers[at] + texts[at].rstrip(b"\n").count(b"\n")
    start = sum(len(line) + 1 for line in data.split(b"\n", taken)[:taken])
    source = replace(source, start=min(start, len(data)), first_line=taken + 1, header=texts[at].rstrip(b"\r\n"))
    below = [index for index in range(at + 1, len(rows)) if rows[index] != rows[at]]
    return Sample(source, rows[at], [rows[index] for index in below], [numbers[index] for index in below])


def _json(source: LogFile, top: lines.Lines, count: int) -> Sample | None:
    """A sample of JSON Lines. None if few lines are whole objects, as in an array, or if one line holds all rows."""
    head, bad = json_lines.parse(top.rows[:count])
    if bad.mean() > 0.5 or (len(top.rows) == 1 and json_lines.is_whole_table(top.rows[0].as_py())):
        return None
    numbers = (top.line_numbers[:count][~bad] + 1).tolist()
    return Sample(replace(source, json=head.schema), head.schema.names, [], numbers, head)


def _typed(source: LogFile, count: int) -> Sample:
    with typed_files.opened(source) as table:
        source, head = replace(source, groups=table.sizes), table.head(count)
    return Sample(source, head.schema.names, [], list(range(1, len(head) + 1)), head)
