"""Opens logs and frames through the source, as tables with one type for each column, and reads them on an engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from ctrmill.etl.dataframes import scan_frame
from ctrmill.etl.engines.base import Dataset, Engine
from ctrmill.etl.enrich import datatypes
from ctrmill.etl.enrich.clocks import NEVER, Times
from ctrmill.etl.enrich.columns import Column, Columns
from ctrmill.etl.enrich.parsing import LATE, TIME, Parser, Tally, Use, Work
from ctrmill.etl.enrich.spec import stated
from ctrmill.etl.enrich.state import REBUILD, Progress
from ctrmill.etl.stages import scan
from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import times
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.opening import frames
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.logs.source import each_once, open_columns


@dataclass(frozen=True)
class Loaded:
    saved: Dataset  # `row`, `time`, and the columns that are used
    rows: int  # kept and rejected
    bytes: int
    rejected: int
    new_from: int  # the number of the last group's first row
    times: Times  # with those that the state has seen


@dataclass(eq=False)
class LogTable:
    """Logs that have been inspected and not yet read. They come in groups, each some files or one frame."""

    name: str
    groups: Sequence[frames.PathsOrFrame]
    logs: Sequence[Sequence[Log]]  # of each group
    opener: Callable[[frames.Frame], list[Log]]  # opens a frame as the logs were opened
    columns: Columns
    stored: dict[Column, str]  # each column's name as it is read
    prefix: str  # of its keys in the spec, such as "joins.0."
    time_format: times.TimeFormat
    progress: Progress | None  # what a state has of it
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
    zone: str,
    progress: Progress | None,
    prefix: str = "",
) -> LogTable:
    """Open logs as one table, with the columns of all the files. A file may lack those that are not `needed`."""
    # The spec names columns, so a log has a header unless the user names them.
    reading = reading if reading.header or reading.columns else replace(reading, header="yes")
    patterns = [str(pattern) for group in groups if not isinstance(group, frames.Frame) for pattern in group]
    time_format = stated(time_format)
    opener = partial(open_columns, reading=reading, needed=needed, time=None if time_format else time, beside=patterns)
    opener = partial(opener, choose=progress.to_open) if progress else opener
    logs = each_once([opener(group) for group in groups])
    if not all(logs):
        raise UsageError(
            "--earlier names only the new logs. --where applies to it too, so name the new day's folder instead."
        )
    names: dict[str, str] = {}  # by their folded form, or as they are where one file has two that fold alike
    kinds: dict[str, list[pa.DataType]] = {}
    having: dict[str, set[int]] = {}  # the logs that give each name
    tops: set[str] = set()  # the names that are a whole column in some log
    for each in progress.columns if progress else ():
        kinds[each.name] = [each.type]
        names.setdefault(name_key(each.name), each.name)
        tops |= set() if each.is_member else {each.name}
    every = [log for group in logs for log in group if log.names]
    for at, log in enumerate(every):
        folded = [name_key(name) for name in log.names]
        assert log.schema is not None
        for name, key in zip(log.names, folded, strict=True):
            shared = name if name in kinds or folded.count(key) > 1 else names.setdefault(key, name)
            kinds.setdefault(shared, []).append(_type(log, log.schema.field(name).type))
            having.setdefault(shared, set()).add(at)
            tops |= {shared} - log.inner
    _check_shared(
        every,
        {name: having.get(name, set()) for name in kinds if name in tops and (name in having or name in needed)},
        needed,
    )
    stored = {}
    for name, kind in ((name, datatypes.common(found)) for name, found in kinds.items()):
        stored[Column(name, kind, is_read=True, is_member=name not in tops, decimal=reading.decimal)] = name
    last = groups[-1]
    title = (
        "the DataFrame" if isinstance(last, frames.Frame) else str(last[0]) + (" and the others" if last[1:] else "")
    )
    format = times.TimeFormat(time_format, zone)
    table = LogTable(title, groups, logs, opener, Columns(title, stored), stored, prefix, format, progress)
    if time:
        table.time = table.use(time, f"{prefix}time")
        table.time.time_format = times.TimeFormat("seconds", zone) if all(log.from_zero for log in every) else format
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


def scan_table(engine: Engine, table: LogTable) -> list[list[scan.ScannedLog]]:
    """Count each group's rows, and cut it into pieces for tasks. The logs that a state has read are left out."""
    wanted, progress = {name_key(table.stored[column]) for column in table.used}, table.progress
    groups = []
    for given, logs in zip(table.groups, table.logs, strict=True):
        if isinstance(given, frames.Frame):
            found = [scan_frame(engine, given, table.opener)]
        else:
            logs = [log for log in logs if not progress or log.path in progress.unread]
            found = scan.scan_logs(engine, [log.only([n for n in log.names if name_key(n) in wanted]) for log in logs])
        groups.append([log for log in found if not progress or progress.note("content", log.digest)])
    return groups


def load(
    engine: Engine,
    table: LogTable,
    groups: Sequence[Sequence[scan.ScannedLog]],
    max_rejected: float,
    size: int,
    since: int = -NEVER,
) -> Loaded:
    """Read the columns that are used into blocks of `size` rows. Bad rows, and any before `since`, are set aside."""
    progress, logs = table.progress, [log for group in groups for log in group]
    held = progress.held if progress else {}
    firsts = list(accumulate([*held.values(), *(log.rows for log in logs)], initial=0))
    work = [Work(path, first) for path, first in zip(held, firsts, strict=False)]
    work += [
        Work(log.name, first, piece)
        for log, first in zip(logs, firsts[len(held) :], strict=False)
        for piece in log.pieces
    ]
    used = {name: column for column, name in table.stored.items() if column in table.used}
    time = table.stored[table.time] if table.time else None
    parser = Parser(used, time, table.time_format, f"{table.prefix}time_format", since, size)
    tasks = engine.range(len(work), max(scan.partitions(sum(log.size for log in logs)), len(held)))
    tallies, (saved,) = engine.persist(f"Reading {table.name}", tasks, partial(parser.run, work), 1)
    tally = Tally.merged(tallies)
    for log in logs:
        log.check_unchanged()
        if progress and not table.prefix and log.name in tally.starts:
            _check_new(log, tally, progress)
    rejected = _review_rejected(table, tally, sum(log.rows for log in logs), max_rejected, since)
    for use in sorted(tally.examples):
        _review_cells(table, used[use[0]], use, tally)
    seen = Times.merged([tally.times, progress.times], np.maximum) if progress else tally.times
    new_from = sum(log.rows for group in groups[:-1] for log in group)
    return Loaded(saved, firsts[-1], tally.bytes, rejected, new_from, seen)


def _check_new(log: scan.ScannedLog, tally: Tally, progress: Progress) -> None:
    """Refuse events that the state has in another form. While they are held back, they are not from before its end."""
    start, squares = tally.starts[log.name][1], tally.squares[log.name] % 2**64
    if log.modified is not None and not progress.note("start", log.name, start):
        raise DataError(f"{log.name} has changed since the state took it in, and its rows would repeat. {REBUILD}")
    is_one_instant = squares == log.rows * start**2 % 2**64  # as the parts of a day with dates alone are
    if not is_one_instant and not progress.note("times", log.rows, squares):
        raise DataError(
            f"{log.name} has the same {log.rows:,} times as a log that the state has taken in, so its rows would "
            f"repeat. If it is a copy, leave it out. {REBUILD}"
        )


def _review_rejected(table: LogTable, tally: Tally, rows: int, max_rejected: float, since: int) -> int:
    rejected, late = tally.rejected.total(), tally.rejected[LATE]
    if late > max_rejected * rows:
        raise DataError(
            f"{late:,} of the {rows:,} new rows of {table.name} are from before {times.isoformat(since)}, where the "
            f"state ends; the first is at {tally.places[LATE][1]}. {REBUILD} Or raise --max-rejected to leave them out."
        )
    if rejected:
        commonest = sorted(tally.rejected, key=lambda each: (-tally.rejected[each], tally.places[each]))[:5]
        causes = "; ".join(f"{each} ({tally.rejected[each]:,}, first at {tally.places[each][1]})" for each in commonest)
        message = f"{rejected:,} of the {rows:,} rows of {table.name} are bad: {causes}."
        if rejected > max_rejected * rows:
            raise DataError(f"{message} Mend them, or raise --max-rejected from {max_rejected} to leave them out.")
        terminal.log.warning(f"{message} They are left out.")
    return rejected


def _review_cells(table: LogTable, column: Column, use: Use, tally: Tally) -> None:
    """Refuse a column if most of its filled cells are not what the spec takes them for, and warn if some are not."""
    name, kind, unread = column.name, use[1], tally.unread[use]
    place, fix = column.number_for, f"If it is meant as text, write string({name}); as a time, timestamp(...)."
    if kind == TIME:
        place = column.time_for
        fix = f"Say how to read it, as to_date({name}, 'dd/MM/yyyy') or timestamp_seconds does."
    message = (
        f"{place} takes '{name}' as {kind}, but in {unread:,} rows of {table.name} it is text "
        f"such as {tally.examples[use]!r:.40}."
    )
    if 2 * unread > tally.filled[use]:
        raise DataError(f"{message} {fix}")
    terminal.log.warning(f"{message} There it counts as missing.")
