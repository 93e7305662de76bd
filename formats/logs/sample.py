"""The head of a file, and what it shows of how the file was saved."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from ctrmill.formats.core import files
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import MAX_COLUMNS
from ctrmill.formats.logs import lines, text
from ctrmill.formats.logs.log import LogFile, Reading
from ctrmill.formats.records.codecs import arrays, parquet

SEPARATORS = "\t,;|\x01 "
MAX_TITLE_LINES = 30
ENOUGH_ROWS = 10  # with fewer, a fault is more likely a bad line than the file's habit

_PACKED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2", b"\x04\x22\x4d\x18": "lz4"}
_REFUSED = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xfd7zXZ": "packed with xz. Unpack it, or pack it with gzip or zstd",
    b"Obj\x01": "Avro. Read it with Spark, and give `ctrmill.prepare` the DataFrame",
}

Row = list[str]
IsHeader = Callable[[Row], bool]


@dataclass(frozen=True)
class Sample:
    source: LogFile
    header: Row | None
    rows: list[Row]
    numbers: list[int]  # each row's line
    types: Sequence[pa.DataType] = ()  # of Parquet's columns

    @property
    def width(self) -> int:
        """The commonest number of cells in a row."""
        widths = Counter(map(len, self.rows))
        return max(widths, key=lambda width: (widths[width], width), default=len(self.header or ()))

    def column(self, index: int) -> pa.StringArray:
        return cells.trimmed(pa.array([row[index] if index < len(row) else "" for row in self.rows], pa.string()))

    def only(self, widths: range) -> "Sample":
        kept = [index for index, row in enumerate(self.rows) if len(row) in widths]
        return replace(self, rows=[self.rows[index] for index in kept], numbers=[self.numbers[index] for index in kept])


def take_sample(path: str, reading: Reading, count: int, is_header: IsHeader, plain: bool = False) -> Sample:
    """Up to `count` rows. The header is a line near the top that `is_header`; what is above it is a title."""
    with files.open_input(path) as file:
        magic, source = file.read(8), LogFile(path, file.size(), reading)
    if magic.startswith(b"PAR1"):
        return _parquet(source, count)
    for mark, what in _REFUSED.items():
        if magic.startswith(mark):
            raise DataError(f"{path} is {what}.")
    source = replace(source, compression=next((name for mark, name in _PACKED.items() if magic.startswith(mark)), None))
    data, final = _head(source, count + 2 * MAX_TITLE_LINES)
    if b"\r" in data and b"\n" not in data:
        source, data = replace(source, newline=b"\r"), data.replace(b"\r", b"\n")
    if plain:  # its lines may be of any length
        data, final = data[: 1 << 16].rstrip(bytes(range(128, 256))), True
    top = lines.split(replace(source, separator=" "), data, 0, None, final)
    texts = [line.decode(errors="replace") for line in top.rows[: max(count, 100)].to_pylist()]
    garbled = text.not_utf8(top.rows)
    if b"\0" in data[:4] or garbled[:1].any() or garbled.sum() >= ENOUGH_ROWS:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8, or pass --encoding, as in cp1252 or utf-16.")
    if texts and re.match(r'\s*\[?\s*\{\s*"', texts[0]):
        raise DataError(f"{path} is JSON. Read it with Spark, and give `ctrmill.prepare` the DataFrame.")
    if plain:
        return Sample(source, None, [], [])
    if not (texts or final):
        raise DataError(f"{path} starts with over {count} blank lines, so its columns cannot be told. Remove them.")
    separator = reading.separator or max(SEPARATORS, key=lambda mark: _evidence(texts[:100], mark, is_header))
    source = replace(source, separator=separator, quoted=_quoted(texts, separator, reading))
    return _below_header(source, data, final, count, is_header)


def _head(source: LogFile, count: int) -> tuple[bytes, bool]:
    """The text of about `count` lines, and whether it is all there is."""
    data = b""
    for _, chunk in lines.chunks(source):
        data += chunk
        found = data.split(b"\n" if b"\n" in data else b"\r", count)
        if len(found) > count:
            return data[: len(data) - len(found[-1])], False
        if len(data) > 2 * lines.MAX_ROW_BYTES:
            return data, False
    return data, True


def _cells(line: str, separator: str, quoted: bool) -> Row:
    line = line.strip("\r\n")
    if quoted and '"' in line:
        try:
            return next(csv.reader([line], delimiter=separator))
        except csv.Error:
            pass
    return line.split(separator)


def _evidence(texts: list[str], separator: str, is_header: IsHeader) -> tuple[bool, float, int]:
    """A separator gives a header, and rows of one width. Spaces, which most text holds, count for less."""
    rows = [_cells(line, separator, separator != "\t") for line in texts]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return False, 0, 0
    ((width, times),) = widths.most_common(1)
    headed = any(len(row) > 1 and is_header(row) for row in rows[:MAX_TITLE_LINES])
    return headed, round(times / len(rows), 1) * (0.5 if separator == " " else 1), width


def _quoted(texts: list[str], separator: str, reading: Reading) -> bool:
    """Between tabs a quote is text, unless the file's writer plainly put them round values."""
    if reading.quotes or separator not in "\t\x01":
        return reading.quotes != "no"
    enclosed = re.compile(f"(?:^|{separator}){lines.QUOTED}(?:{separator}|\r?$)")
    marked = [bool(enclosed.search(line)) for line in texts]
    return len(marked) > 1 and sum(marked) >= max(2, len(marked) / 2)


def _below_header(source: LogFile, data: bytes, final: bool, count: int, is_header: IsHeader) -> Sample:
    found = lines.split(source, data, 0, None, final)
    if not source.reading.quotes and (escapes := found.broken & cells.matches(found.rows, r'\\"')).any():
        raise DataError(
            f'{source.path}, line {found.numbers[escapes][0] + 1}: a quoted value holds \\". If that stands for a '
            "quote, as in Spark's CSV, pass --quotes backslash; to set such lines aside, --quotes yes."
        )
    texts = found.rows[: count + MAX_TITLE_LINES].to_pylist()
    rows = [_cells(row.decode(errors="replace"), source.separator, source.quoted) for row in texts]
    if max(map(len, rows), default=0) > MAX_COLUMNS:
        raise DataError(f"{source.path} has over {MAX_COLUMNS:,} columns, the limit. Check --separator.")
    numbers = (found.numbers[: len(rows)] + 1).tolist()
    sample, said = Sample(source, None, rows, numbers), source.reading.header
    width, top = sample.width, rows[:MAX_TITLE_LINES]
    # Only a title may be passed over, so the search ends at the first row that is wide and filled enough to be data.
    filled = (at for at, row in enumerate(top) if len(row) == width < 2 * sum(map(bool, row)))
    candidates = range(0 if said == "no" else next(filled, len(top) - 1) + 1)
    headers = [index for index in candidates if is_header(rows[index])] or (candidates if said == "yes" else ())
    if not headers:
        return sample
    at = min(headers, key=lambda index: len(rows[index]) < width - 1)  # a title is narrower
    taken = numbers[at] + texts[at].rstrip(b"\n").count(b"\n")
    start = sum(len(line) + 1 for line in data.split(b"\n", taken)[:taken])
    source = replace(source, start=min(start, len(data)), first_line=taken + 1, header=texts[at].rstrip(b"\r\n"))
    below = [index for index in range(at + 1, len(rows)) if rows[index] != rows[at]]
    return Sample(source, rows[at], [rows[index] for index in below], [numbers[index] for index in below])


def is_plain(kind: pa.DataType) -> bool:
    """Whether a column of this type can be read: it holds single values, or lists of them."""
    return not pa.types.is_nested(kind.value_type if arrays.is_list(kind) else kind)


def _parquet(source: LogFile, count: int) -> Sample:
    with files.open_input(source.path) as file, parquet.opened(file, source.path, lines.CHUNK_BYTES) as stored:
        groups = [stored.metadata.row_group(index) for index in range(stored.num_row_groups)]
        head = next(stored.iter_batches(count, use_threads=False), None) if groups else None
        schema = stored.schema_arrow
    # Repeated values are stored once, so the stored size alone would say too little of the work.
    sizes = tuple(max(group.total_byte_size, 6 * group.num_rows * len(schema)) for group in groups)
    rows = [list(row) for row in zip(*map(_texts, head.columns if head else ()), strict=True)]
    return Sample(replace(source, groups=sizes), schema.names, rows, list(range(1, len(rows) + 1)), schema.types)


def _texts(column: pa.Array) -> list[str]:
    try:
        return list(cells.shown(column).to_pylist())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # it matters only if the recipe reads this column
        return [""] * len(column)
