"""Logs and frames as Spark frames, through the readers that `prepare` uses. Spark's own would guess types from data."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import pyarrow as pa
from pyspark.sql import DataFrame, Row, functions, types

from ctrmill.etl.dataframes import scan_frame
from ctrmill.etl.engines import spark_tasks
from ctrmill.etl.engines.base import Batches, keys
from ctrmill.etl.engines.spark import SparkEngine
from ctrmill.etl.enrich import datatypes
from ctrmill.etl.enrich.columns import Column, Columns
from ctrmill.etl.enrich.parsing import Parser
from ctrmill.etl.enrich.spec import SECOND
from ctrmill.etl.stages import scan
from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.logs.applying.inspection import each_once
from ctrmill.formats.logs.detecting.discovery import open_columns
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.opening import frames
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.logs.reading.pieces import Piece

_PACKED_DATE = re.compile(r"((19|20)\d\d|\d\d(?=\d{4}$|\d{6}$))(0[1-9]|1[0-2])([0-2]\d|3[01])(\d\d){0,3}")


@dataclass(frozen=True)
class Loaded:
    frame: DataFrame  # cached: `row`, `time`, and the columns that are used
    rows: int  # kept and rejected
    rejected: int
    starts: list[int]  # the number of each group's first row
    last: int | None  # the latest time


@dataclass(eq=False)
class Table:
    """Logs that have been inspected and not yet read. They come in groups, each some files or one frame."""

    name: str
    groups: Sequence[frames.PathsOrFrame]
    logs: Sequence[Sequence[Log]]  # of each group
    columns: Columns
    stored: dict[Column, tuple[str, pa.DataType]]  # each column's name and type as it is read
    prefix: str  # of its keys in the spec, such as "joins.0."
    time: Column | None = None
    time_format: str | None = None
    used: set[Column] = field(default_factory=set)

    def use(self, name: str, place: str) -> Column:
        self.used.add(column := self.columns.get(name, place))
        return column

    def use_time(self, name: str, format: str | None) -> None:
        self.time, self.time_format = self.use(name, f"{self.prefix}time"), None if format == "auto" else format
        self.time.is_time = True


def _type(log: Log, kind: pa.DataType) -> pa.DataType:
    """Where a file has no schema, its later rows may not fit the types of its first. Text holds them all."""
    if log.source.has_schema or pa.types.is_struct(kind):
        return kind
    if arrays.is_list(kind):
        return kind if pa.types.is_nested(kind.value_type) else pa.list_(pa.string())
    return pa.string()


def open_table(
    groups: Sequence[frames.PathsOrFrame], reading: Reading, needed: Sequence[str], prefix: str = ""
) -> Table:
    """Its columns are those of all the files. A file may lack those that are not `needed`."""
    # The spec names columns, so a log has a header unless the user names them.
    reading = reading if reading.header or reading.columns else replace(reading, header="yes")
    patterns = [str(pattern) for group in groups if not isinstance(group, frames.Frame) for pattern in group]
    logs = each_once([open_columns(group, reading, needed, patterns) for group in groups])
    if not all(logs):
        raise UsageError(
            "--earlier names only the new logs. --where applies to it too, so name the new day's folder instead."
        )
    names: dict[str, str] = {}  # by their folded form, or as they are where one file has two that fold alike
    kinds: dict[str, list[pa.DataType]] = {}
    having: dict[str, set[str]] = {}
    for log in (log for group in logs for log in group):
        folded = [name_key(name) for name in log.names]
        assert log.schema is not None
        having[log.path] = set()
        for name, key in zip(log.names, folded, strict=True):
            shared = name if name in kinds or folded.count(key) > 1 else names.setdefault(key, name)
            kinds.setdefault(shared, []).append(_type(log, log.schema.field(name).type))
            having[log.path].add(shared)
    _check_shared(having, list(kinds), needed)
    stored = {}
    for name, kind in ((name, datatypes.common(found)) for name, found in kinds.items()):
        stored[Column(name, datatypes.spark_type(kind), is_read=True)] = name, kind
    last = groups[-1]
    title = (
        "the DataFrame" if isinstance(last, frames.Frame) else str(last[0]) + (" and the others" if last[1:] else "")
    )
    return Table(title, groups, logs, Columns(title, stored), stored, prefix)


def _check_shared(having: dict[str, set[str]], names: Sequence[str], needed: Sequence[str]) -> None:
    wanted = set(map(name_key, needed))
    for name in names:
        if lacking := [path for path, own in having.items() if own and name not in own]:
            if name_key(name) in wanted:
                raise DataError(f"{lacking[0]} has no column '{name}', which the other logs have and the spec reads.")
            terminal.log.warning(f"{lacking[0]} has no column '{name}', so its rows have no value for it.")


def scan_table(engine: SparkEngine, table: Table) -> list[list[scan.ScannedLog]]:
    """Counts each group's rows, and cuts it into pieces for tasks."""
    wanted = {name_key(table.stored[column][0]) for column in table.used}
    return [
        [scan_frame(engine, given, None, logs[0].source.reading)]
        if isinstance(given, frames.Frame)
        else scan.scan_logs(
            engine, [log.only([name for name in log.names if name_key(name) in wanted]) for log in logs]
        )
        for given, logs in zip(table.groups, table.logs, strict=True)
    ]


def _parse(
    parser: Parser, work: Sequence[tuple[Piece, str, int]], _: int, batches: Batches
) -> Iterator[pa.RecordBatch]:
    for key in keys(batches):
        yield from parser.batches(*work[key])


def load(
    engine: SparkEngine, table: Table, groups: Sequence[Sequence[scan.ScannedLog]], zone: str, max_rejected: float
) -> Loaded:
    """Reads the columns that are used, numbers the rows, and sets bad ones aside."""
    used = [column for column in table.stored if column in table.used]
    numbers = [column for column in used if column.number_for]
    parser = Parser(
        dict(table.stored[column] for column in used),
        [table.stored[column][0] for column in numbers],
        table.stored[table.time][0] if table.time else None,
        table.time_format,
        zone,
        f"{table.prefix}time_format",
    )
    logs = [log for group in groups for log in group]
    firsts = list(accumulate((log.rows for log in logs), initial=0))
    work = [(piece, log.name, first) for log, first in zip(logs, firsts, strict=False) for piece in log.pieces]
    names = ["row", "time", "reason", "place", *(each.sql for each in used), *(each.parsed for each in numbers)]
    schema = types.StructType([types.StructField(each.name, datatypes.spark_type(each.type)) for each in parser.schema])
    tasks = engine.range(len(work), scan.partitions(sum(log.size for log in logs)))
    frame = engine.cache(tasks.mapInArrow(partial(spark_tasks.run, partial(_parse, parser, work)), schema).toDF(*names))

    figures = ["count(*) as rows", "min(time) as first", "max(time) as last", "min(struct(row, place)) as example"]
    for column in numbers:
        unread = f"{column.parsed} = double('infinity')"
        figures.append(
            f"struct(count({column.parsed}), count_if({unread}), min(if({unread}, {column.sql}, null))) as {column.sql}"
        )
    with terminal.progress(f"Reading {table.name}", None):
        found = {each.reason: each for each in frame.groupBy("reason").agg(*map(functions.expr, figures)).collect()}
    for log in logs:
        log.check_unchanged()
    kept = found.pop(None, None)
    rejected = _review_rejected(table, list(found.values()), firsts[-1], max_rejected)
    if kept:
        _review_times(table, kept.first, kept.last)
        for column in numbers:
            _review_numbers(table, column, *kept[column.sql])
    starts = list(accumulate((sum(log.rows for log in group) for group in groups), initial=0))
    return Loaded(
        frame.where("reason is null").drop("reason", "place"), firsts[-1], rejected, starts, kept.last if kept else None
    )


def _review_rejected(table: Table, groups: Sequence[Row], rows: int, max_rejected: float) -> int:
    rejected = sum(each.rows for each in groups)
    if rejected:
        commonest = sorted(groups, key=lambda each: (-each.rows, each.example.row))[:5]
        causes = "; ".join(f"{each.reason} ({each.rows:,}, first at {each.example.place})" for each in commonest)
        message = f"{rejected:,} of the {rows:,} rows of {table.name} are bad: {causes}."
        if rejected > max_rejected * rows:
            raise DataError(f"{message} Mend them, or raise --max-rejected from {max_rejected} to leave them out.")
        terminal.log.warning(f"{message} They are left out.")
    return int(rejected)


def _review_times(table: Table, first: int, last: int) -> None:
    """Numbers are taken to count from 1970. Those like 2024013109 could do so, and may be something else."""
    if not table.time or table.time_format or not isinstance(table.time.type, types.StringType | types.NumericType):
        return
    name, key = table.time.name, f"{table.prefix}time_format"
    ends = [end // (SECOND if end < 4e15 and end % SECOND == 0 else 1000) for end in (first, last)]
    if all(_PACKED_DATE.fullmatch(str(end)) for end in ends):
        raise DataError(
            f"{table.name}: '{name}' runs from {ends[0]} to {ends[1]}, which may be dates or times since 1970. "
            f'Give {key}, such as "%Y%m%d", "%y%m%d%H", "seconds" or "milliseconds".'
        )
    if 0 <= last < 1e8 * SECOND:
        terminal.log.warning(f"{table.name}: '{name}' holds small numbers, taken as seconds. If not, give {key}.")


def _review_numbers(table: Table, column: Column, filled: int, unread: int, example: str) -> None:
    message = (
        f"{column.number_for} takes '{column.name}' as a number, but in {unread:,} rows of {table.name} it is text "
        f"such as {example!r:.40}."
    )
    if 2 * unread > filled:
        raise DataError(f"{message} If it is meant as text, write string({column.name}); as a time, timestamp(...).")
    if unread:
        terminal.log.warning(f"{message} There it counts as missing.")
