"""Describes a log: the user's flags (`Reading`), its bytes (`LogFile`), and the columns to read from it (`Log`)."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

import pyarrow as pa

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.groups import MAX_COLUMNS, expand
from ctrmill.formats.logs.finding import partitions
from ctrmill.formats.logs.finding.table_file import Found, TableFile
from ctrmill.formats.logs.opening import containers, frames

ENOUGH_ROWS = 10  # with fewer, a fault is more likely a bad line than the file's habit


@dataclass(frozen=True)
class Reading:
    """The flags that say how to read a log, such as --separator. One that is None is detected from the file."""

    separator: str | None = None
    header: Literal["yes", "no"] | None = None
    quotes: Literal["yes", "no", "backslash"] | None = None
    columns: str | None = None
    skip_columns: int = 0
    pad_rows: bool = False
    decimal: Literal["point", "comma"] | None = None
    encoding: str | None = None
    unlabelled: bool = False
    where: str | None = None  # a condition on partition folders

    def __post_init__(self) -> None:
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        mark = self.separator
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n\0'):
            raise UsageError(f"--separator must be 'tab' or one ASCII character, not a letter or a quote: {mark!r}.")
        choices = {"header": ("yes", "no"), "quotes": ("yes", "no", "backslash"), "decimal": ("point", "comma")}
        for flag, allowed in choices.items():
            if getattr(self, flag) not in (None, *allowed):
                raise UsageError(f"--{flag} must be {' or '.join(allowed)}, not {getattr(self, flag)!r}.")
        if not 0 <= self.skip_columns <= MAX_COLUMNS:
            raise UsageError(f"--skip-columns must be between 0 and {MAX_COLUMNS:,}, not {self.skip_columns}.")
        try:
            " ".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding: '{self.encoding}' is unknown. Try cp1252, latin-1 or utf-16.") from None

    @property
    def names(self) -> tuple[str, ...]:
        try:
            return expand(name.strip() for name in self.columns.split(",")) if self.columns else ()
        except ValueError as error:
            raise UsageError(f"--columns: {error}.") from None


@dataclass(frozen=True)
class LogFile:
    """A file, and how its bytes become rows."""

    path: str
    size: int  # as stored
    reading: Reading
    groups: tuple[int, ...] | None = None  # of a typed log alone: the unpacked bytes of each part that is read alone
    format: str = "parquet"  # or orc, tfrecord, ofrecord, frame, text, or words for text that has no columns
    table: pa.Table | None = field(default=None, compare=False)  # a frame's rows
    json: pa.Schema | None = None  # of JSON Lines alone: the types that its first rows have
    packing: tuple[str, ...] = ()  # its layers of compression, outermost first
    newline: bytes = b"\n"
    separator: str = "\t"
    quoted: bool = False
    start: int = 0  # where the rows begin, below any title and header
    first_line: int = 1  # the number of the line there
    header: bytes = b""  # the header's line, to skip where files joined by `cat` repeat it
    block_bytes: int | None = None  # of text, parsed at once; by default, `lines.BLOCK_BYTES`
    table_file: TableFile | None = None  # where it is a file of a Delta or Iceberg table

    @staticmethod
    def of(log: Found | frames.Frame, reading: Reading) -> "LogFile":
        """Identify a file's size, format and packing. How its text is laid out is left to `take_sample`."""
        if isinstance(log, frames.Frame):
            return LogFile(frames.NAME, log.table.nbytes, reading, format="frame", table=log.table)
        if isinstance(log, TableFile):
            with files.open_input(log.path) as file:
                return LogFile(log.path, file.size(), reading, table_file=log)
        packing, format = containers.identify(log)
        return LogFile(log, files.info(log).size, reading, format=format, packing=packing)

    @property
    def found(self) -> Found:
        """The path, or the table's file, that opens the same rows again."""
        return self.table_file or self.path

    @property
    def folders(self) -> dict[str, str | None]:
        """The columns that its partition folders give. A table's partition columns are among its own."""
        return {} if self.table_file else partitions.values(self.path)

    @property
    def is_stream(self) -> bool:
        """Whether it is text that can only be read from its start."""
        return self.groups is None and bool(self.packing or self.reading.encoding)

    @property
    def is_delimited(self) -> bool:
        return self.groups is None and self.json is None

    @property
    def is_records(self) -> bool:
        return self.format in ("tfrecord", "ofrecord")

    @property
    def has_schema(self) -> bool:
        """Whether all rows have the same columns. A record or a JSON object may lack some, and bring new ones."""
        return self.json is None and not self.is_records


@dataclass(frozen=True)
class Log:
    """An opened log: its file, and which of its columns are read under which names. It travels to tasks."""

    source: LogFile
    columns: tuple[str, ...]  # the name to read each column of the file under, or "" to skip it
    stored: tuple[str, ...] = ()  # of a typed log or JSON: its own name for each of `columns`, such as `user.age`
    partitions: tuple[tuple[str, str | None], ...] = ()  # the columns read from folders' names, with their values
    inner: frozenset[str] = frozenset()  # the names that reach inside a column, as `user.age` does
    singles: frozenset[str] = frozenset()  # the columns in which a list stands for its one item, as in records
    floats: frozenset[str] = frozenset()  # the columns whose text is not needed, and may be parsed as floats at once
    unmarked: frozenset[str] = frozenset()  # the numbers whose first rows do not show which the decimal mark is
    from_zero: frozenset[str] = frozenset()  # the times whose first rows are small numbers, so that 0 is a time
    schema: pa.Schema | None = None  # the columns' types, if it was opened with all its columns

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that are read."""
        return (*filter(None, self.columns), *dict(self.partitions))

    @property
    def stored_names(self) -> dict[str, str]:
        """Each column that is read from a typed log or from JSON, with the file's own name for it."""
        return {name: own for name, own in zip(self.columns, self.stored, strict=True) if name}

    def only(self, names: Collection[str]) -> "Log":
        """The same log, with no other columns read."""
        return replace(
            self,
            columns=tuple(name if name in names else "" for name in self.columns),
            partitions=tuple(each for each in self.partitions if each[0] in names),
            schema=self.schema and pa.schema([each for each in self.schema if each.name in names]),
        )

    @property
    def path(self) -> str:
        return self.source.path

    @property
    def size(self) -> int:
        return self.source.size
