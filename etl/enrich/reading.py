"""Opens logs and frames through the source, as tables with one type for each column, and reads them on an engine."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from ctrmill.etl.dataframes import scan_frame
from ctrmill.etl.engines.base import Dataset, Engine
from ctrmill.etl.enrich import blocks, datatypes, lookups
from ctrmill.etl.enrich.clocks import NEVER, LogTimes
from ctrmill.etl.enrich.columns import ColumnSet, EventColumn
from ctrmill.etl.enrich.expressions.formula import names_in
from ctrmill.etl.enrich.parsing import LATE, TIME, BlockParser, ParseItem, Tally, Use
from ctrmill.etl.enrich.spec import JoinSpec, SideReading, Spec
from ctrmill.etl.enrich.state import REBUILD, EnrichState, Progress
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

Scanned = Sequence[Sequence[scan.ScannedLog]]  # the new logs of each group


@dataclass(frozen=True)
class LoadedLog:
    """A table that has been read into blocks."""

    saved: Dataset  # `row`, `time`, and the columns that are used
    rows: int  # kept and rejected
    bytes: int
    rejected: int
    new_from: int  # the number of the last group's first row
    times: LogTimes  # with those that the state has seen

    @property
    def row_bytes(self) -> int:
        return self.bytes // max(self.rows, 1)

    def source(self, entries: lookups.EntriesOf) -> lookups.Source:
        return lookups.Source(self.saved, self.rows, self.bytes, entries)


@dataclass(eq=False)
class LogTable:
    """Logs that have been inspected and not yet read. A server's table has none, as callers send its rows."""

    columns: ColumnSet
    time_name: str | None
    time_format: times.TimeFormat
    progress: Progress = field(default_factory=Progress)  # what a state has of it
    prefix: str = ""  # of its keys in the spec, such as "joins.0."
    groups: Sequence[tuple[frames.PathsOrFrame, Sequence[Log]]] = ()  # some files or one frame, and their logs
    opener: Callable[[frames.Frame], list[Log]] = lambda _: []  # opens a frame as the logs were opened

    def __post_init__(self) -> None:
        self.name, self.logs = self.columns.owner, [log for _, logs in self.groups for log in logs if log.names]
        self.time = self.columns.get(self.time_name, f"{self.prefix}time") if self.time_name else None
        self.used = {self.time} if self.time else set()  # the columns to read. Planning adds to them
        if self.time:
            counted = self.logs and all(log.from_zero for log in self.logs)
            self.time.time_format = replace(self.time_format, format="seconds") if counted else self.time_format

    def scan(self, engine: Engine) -> Scanned:
        """Count each group's rows, and cut it into pieces for tasks. The logs that a state has read are left out."""
        wanted, groups = {name_key(column.read_as) for column in self.used}, []
        for given, logs in self.groups:
            if isinstance(given, frames.Frame):
                found = [scan_frame(engine, given, self.opener)]
            else:
                narrowed = (log.only([name for name in log.names if name_key(name) in wanted]) for log in logs)
                found = scan.scan_logs(engine, [log for log in narrowed if log.path in self.progress.unread])
            groups.append([log for log in found if self.progress.note("content", log.digest)])
        return groups

    def load(
        self, engine: Engine, max_rejected: float, groups: Scanned = (), size: int | None = None, since: int = -NEVER
    ) -> LoadedLog:
        """Read the state's held rows and then the logs, into blocks of `size` rows. `groups` is what `scan` gave.

        Bad rows, those before `since`, and those that repeat a held one are rejected.
        """
        groups, progress, held = groups or self.scan(engine), self.progress, self.progress.held
        logs = [log for group in groups for log in group]
        firsts = list(accumulate([*held.values(), *(log.rows for log in logs)], initial=0))
        work = [ParseItem(path, first) for path, first in zip(held, firsts, strict=False)]
        for log, first in zip(logs, firsts[len(held) :], strict=False):
            work += [ParseItem(log.name, first, piece) for piece in log.pieces]
        parser = self._parser(size or blocks.BLOCK_ROWS, since)

        def read(parser: BlockParser) -> tuple[Tally, Dataset]:
            tasks = engine.range(len(work), max(scan.partitions(sum(log.size for log in logs)), len(held)))
            tallies, (saved,) = engine.persist(f"Reading {self.name}", tasks, partial(parser.run, work), 1)
            return Tally.merged(tallies), saved

        tally, saved = read(parser)
        for log in logs:
            log.check_unchanged()
            start = None if self.prefix or log.modified is None else tally.starts.get(log.name)
            if start is not None and not progress.note("start", log.name, start):
                raise DataError(
                    f"{log.name} has changed since the state took it in, and its rows would repeat. {REBUILD}"
                )
        if tally.likenesses:  # which is rare, so the logs are read again if some rows do repeat
            compare = partial(parser.held_among, np.concatenate(tally.likenesses), firsts[len(held)])
            if len(repeats := np.concatenate(engine.run("Comparing with the held rows", saved, compare))):
                engine.release(saved)
                tally, saved = read(replace(parser, repeats=repeats))
        rejected = _review_rejected(self, tally, sum(log.rows for log in logs), max_rejected, since)
        for use in sorted(tally.examples):
            _review_cells(self, parser.columns[use[0]], use, tally)
        seen = LogTimes.merged([tally.times, progress.times], np.maximum)
        new_from = sum(log.rows for group in groups[:-1] for log in group)
        return LoadedLog(saved, firsts[-1], tally.bytes, rejected, new_from, seen)

    def _parser(self, size: int, since: int) -> BlockParser:
        used = {column.read_as: column for column in self.columns if column in self.used}
        # An event that comes again may lie in another day's folder.
        held = {column.name for column in self.progress.columns} - {n for log in self.logs for n, _ in log.partitions}
        held_times = self.progress.times if any(self.progress.held.values()) else LogTimes()
        compared, time = [own for name, own in used.items() if name in held], self.time.read_as if self.time else None
        return BlockParser(used, time, self.time_format, f"{self.prefix}time_format", since, size, held_times, compared)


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
    format: times.TimeFormat,
    progress: Progress,
    prefix: str = "",
) -> LogTable:
    """Open logs as one table, with the columns of all the files. A file may lack those that are not `needed`."""
    # The spec names columns, so a log has a header unless the user names them.
    reading = reading if reading.header or reading.columns else replace(reading, header="yes")
    patterns = [str(pattern) for group in groups if not isinstance(group, frames.Frame) for pattern in group]
    needed, detected = [*([time] if time else []), *needed], None if format.format else time
    opener = partial(
        open_columns, reading=reading, needed=needed, time=detected, beside=patterns, choose=progress.to_open
    )
    logs = each_once([opener(group) for group in groups])
    if not all(logs):
        raise UsageError(
            "--earlier names only the new logs. --where applies to it too, so name the new day's folder instead."
        )
    names: dict[str, str] = {}  # by their folded form, or as they are where one file has two that fold alike
    kinds: dict[str, list[pa.DataType]] = {}
    having: dict[str, set[int]] = {}  # the logs that give each name
    tops: set[str] = set()  # the names that are a whole column in some log
    for each in progress.columns:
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
    whole = (name for name in kinds if name in tops and (name in having or name in needed))
    _check_shared(every, {name: having.get(name, set()) for name in whole}, needed)
    columns = (
        EventColumn(name, datatypes.common(found), is_read=True, is_member=name not in tops, decimal=reading.decimal)
        for name, found in kinds.items()
    )
    last = groups[-1]
    title = "the DataFrame" if isinstance(last, frames.Frame) else f"{last[0]}{' and the others' * bool(last[1:])}"
    return LogTable(
        ColumnSet(title, columns), time, format, progress, prefix, [*zip(groups, logs, strict=True)], opener
    )


def open_side(spec: Spec, place: str, logs: frames.PathsOrFrame, flags: SideReading, state: EnrichState) -> LogTable:
    """Open the table of the join or outcome at `place`. Its own `reading` wins over the command's `flags`."""
    side = spec.sides[place]
    own = {key: value for each in (flags, side.reading) for key, value in asdict(each).items() if value is not None}
    time = side.time if isinstance(side, JoinSpec) else side.time or spec.time
    others = (side.columns or ()) if isinstance(side, JoinSpec) else names_in(side.where)
    progress = state.progress(place) if time else Progress()  # a table with no times is read whole in each run
    try:
        return open_table(
            [logs], Reading(**own), [*side.on, *others], time, spec.format_of(side), progress, f"{place}."
        )
    except (DataError, UsageError) as error:
        raise type(error)(f"{place}.logs: {error} This table's reading flags go in {place}.reading.") from None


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


def _review_rejected(table: LogTable, tally: Tally, rows: int, max_rejected: float, since: int) -> int:
    """Refuse a table with too many rejected rows, and warn of fewer. Returns their number."""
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


def _review_cells(table: LogTable, column: EventColumn, use: Use, tally: Tally) -> None:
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
