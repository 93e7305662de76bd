"""Reads logs and frames into Spark through the source. Spark's own readers would guess types from the data."""

from collections.abc import Callable, Iterator, Sequence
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
from ctrmill.etl.stages import scan
from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.opening import frames
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.logs.source import each_once, open_columns


@dataclass(frozen=True)
class Loaded:
    frame: DataFrame  # cached: `row`, `time`, and the columns that are used
    rows: int  # kept and rejected
    rejected: int
    starts: list[int]  # the number of each group's first row
    last: int | None  # the latest time


@dataclass(eq=False)
class LogTable:
    """Logs that have been inspected and not yet read. They come in groups, each some files or one frame."""

    name: str
    groups: Sequence[frames.PathsOrFrame]
    logs: Sequence[Sequence[Log]]  # of each group
    opener: Callable[[frames.Frame], list[Log]]  # opens a frame as the logs were opened
    columns: Columns
    stored: dict[Column, tuple[str, pa.DataType]]  # each column's name and type as it is read
    prefix: str  # of its keys in the spec, such as "joins.0."
    time_format: str | None
    time: Column | None = None
    used: set[Column] = field(default_factory=set)

    def use(self, name: str, place: str) -> Column:
        self.used.add(column := self.columns.get(name, place))
        return column


def _type(log: Log, kind: pa.DataType) -> pa.DataType:
    """The type to read a column in. The plain values of JSON and records are text, so that later logs fit it too."""
    if log.source.has_schema or not typed.is_plain(kind):
        return kind
    return pa.list_(pa.string()) if arrays.is_list(kind) else pa.string()


def open_table(
    groups: Sequence[frames.PathsOrFrame],
    reading: Reading,
    needed: Sequence[str],
    time: str | None,
    time_format: str | None,
    prefix: str = "",
) -> LogTable:
    """Open logs as one table, with the columns of all the files. A file may lack those that are not `needed`."""
    # The spec names columns, so a log has a header unless the user names them.
    reading = reading if reading.header or reading.columns else replace(reading, header="yes")
    patterns = [str(pattern) for group in groups if not isinstance(group, frames.Frame) for pattern in group]
    time_format = None if time_format == "auto" else time_format
    opener = partial(open_columns, reading=reading, needed=needed, time=None if time_format else time, beside=patterns)
    logs = each_once([opener(group) for group in groups])
    if not all(logs):
        raise UsageError(
            "--earlier names only the new logs. --where applies to it too, so name the new day's folder instead."
        )
    names: dict[str, str] = {}  # by their folded form, or as they are where one file has two that fold alike
    kinds: dict[str, list[pa.DataType]] = {}
    having: dict[str, set[int]] = {}  # the logs that give each name
    tops: set[str] = set()  # the names that are a whole column in some log
    every = [log for group in logs for log in group if log.names]
    for at, log in enumerate(every):
        folded = [name_key(name) for name in log.names]
        assert log.schema is not None
        for name, key in zip(log.names, folded, strict=True):
            shared = name if name in kinds or folded.count(key) > 1 else names.setdefault(key, name)
            kinds.setdefault(shared, []).append(_type(log, log.schema.field(name).type))
            having.setdefault(shared, set()).add(at)
            tops |= {shared} - log.inner
    _check_shared(every, {name: own for name, own in having.items() if name in tops}, needed)
    stored = {}
    for name, kind in ((name, datatypes.common(found)) for name, found in kinds.items()):
        stored[Column(name, datatypes.spark_type(kind), is_read=True, is_member=name not in tops)] = name, kind
    last = groups[-1]
    title = (
        "the DataFrame" if isinstance(last, frames.Frame) else str(last[0]) + (" and the others" if last[1:] else "")
    )
    table = LogTable(title, groups, logs, opener, Columns(title, stored), stored, prefix, time_format)
    if time:
        table.time = table.use(time, f"{prefix}time")
        table.time.is_time = True
    return table


def _check_shared(logs: Sequence[Log], having: dict[str, set[int]], needed: Sequence[str]) -> None:
    """Warn of a column that some logs lack. If the spec reads it, refuse them, unless they are JSON or records."""
    wanted = set(map(name_key, needed))
    for name, own in having.items():
        lacking = [log for at, log in enumerate(logs) if at not in own]
        for log in lacking if name_key(name) in wanted else ():
            if log.source.has_schema:
                raise DataError(f"{log.path} has no column '{name}', which the other logs have and the spec reads.")
        if lacking:
            terminal.log.warning(f"{lacking[0].path} has no column '{name}', so its rows have no value for it.")


def scan_table(engine: SparkEngine, table: LogTable) -> list[list[scan.ScannedLog]]:
    """Counts each group's rows, and cuts it into pieces for tasks."""
    wanted = {name_key(table.stored[column][0]) for column in table.used}
    return [
        [scan_frame(engine, given, table.opener)]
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
    engine: SparkEngine, table: LogTable, groups: Sequence[Sequence[scan.ScannedLog]], zone: str, max_rejected: float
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

    figures = ["count(*) as rows", "max(time) as last", "min(struct(row, place)) as example"]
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
        for column in numbers:
            _review_numbers(table, column, *kept[column.sql])
    starts = list(accumulate((sum(log.rows for log in group) for group in groups), initial=0))
    return Loaded(
        frame.where("reason is null").drop("reason", "place"), firsts[-1], rejected, starts, kept.last if kept else None
    )


def _review_rejected(table: LogTable, groups: Sequence[Row], rows: int, max_rejected: float) -> int:
    rejected = sum(each.rows for each in groups)
    if rejected:
        commonest = sorted(groups, key=lambda each: (-each.rows, each.example.row))[:5]
        causes = "; ".join(f"{each.reason} ({each.rows:,}, first at {each.example.place})" for each in commonest)
        message = f"{rejected:,} of the {rows:,} rows of {table.name} are bad: {causes}."
        if rejected > max_rejected * rows:
            raise DataError(f"{message} Mend them, or raise --max-rejected from {max_rejected} to leave them out.")
        terminal.log.warning(f"{message} They are left out.")
    return int(rejected)


def _review_numbers(table: LogTable, column: Column, filled: int, unread: int, example: str) -> None:
    message = (
        f"{column.number_for} takes '{column.name}' as a number, but in {unread:,} rows of {table.name} it is text "
        f"such as {example!r:.40}."
    )
    if 2 * unread > filled:
        raise DataError(f"{message} If it is meant as text, write string({column.name}); as a time, timestamp(...).")
    if unread:
        terminal.log.warning(f"{message} There it counts as missing.")
