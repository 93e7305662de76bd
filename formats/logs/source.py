"""Finds and opens logs for every command: detects each file's format, header and columns, and returns a `Log`.

It knows no recipe. A file that could be read in two ways raises a `DataError` here, before any long work.

    logs = open_columns(["events/"], Reading())  # with all columns; `open_each` opens only the `WantedColumns` ones
    for rows in read_raw(Piece(logs[0])):  # or `pieces.cut` the log, for tasks to read in parallel
        rows.columns["user"], rows.numbers("price"), rows.instants("time"), rows.rejected()
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import times
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.detecting import decimals, discovery
from ctrmill.formats.logs.detecting.matching import WantedColumns, match, name_key
from ctrmill.formats.logs.detecting.sample import Sample, take_sample
from ctrmill.formats.logs.finding import listing, partitions, search
from ctrmill.formats.logs.finding.table_file import Found
from ctrmill.formats.logs.opening import twins
from ctrmill.formats.logs.opening.frames import Frame, PathsOrFrame
from ctrmill.formats.logs.opening.log import Log, Reading

SAMPLE_ROWS = 200
SEARCHED_LOGS, SEARCHED_BYTES = 16, 256 << 20  # how far to look for a wanted column that the first rows lack

Inputs = Sequence[Found | Frame]  # files that have been found, or one frame


@dataclass(frozen=True)
class Opened:
    """A log, with its first rows for the caller to check."""

    log: Log
    columns: Mapping[str, pa.Array]  # the wanted columns of those rows: as text, or in a typed file's own types
    lines: Sequence[int]  # each row's line number
    titles: Mapping[str, str]  # each column's name as the header spells it


def find_files(logs: PathsOrFrame, reading: Reading, *, sidecars: bool = False) -> Inputs:
    """List the files of paths, globs and tables that meet --where. With `sidecars`, READMEs are listed too."""
    if not isinstance(logs, Frame):
        return search.find(logs, reading.where, sidecars=sidecars)
    if reading.where is not None:
        raise UsageError("`where` chooses among partition folders, and a frame has none. Filter the frame itself.")
    return [logs]


def each_once(groups: Sequence[Sequence[Log]]) -> list[list[Log]]:
    """Drop duplicate logs, with a warning. Of `groups` such as train, valid and test, the last keeps a shared log."""
    return twins.once(groups, lambda log: (None if log.source.format == "frame" else log.source.found, log.partitions))


def evenly_spaced(count: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced indices from 0 to `count` - 1, with both ends. `most` is at least 2."""
    return sorted({index * (count - 1) // (most - 1) for index in range(most)})


def open_each(found: Inputs, wanted: WantedColumns, reading: Reading, rows: int = SAMPLE_ROWS) -> Iterator[Opened]:
    """Open each file for the `wanted` columns, with its first `rows` rows. Raises `DataError` if one is absent."""
    is_header = replace(wanted, order=reading.names or wanted.order).is_header

    @cache
    def searched(index: int) -> pa.Schema:
        sample = take_sample(found[index], reading, SAMPLE_ROWS, is_header)
        return discovery.survey(sample, SEARCHED_BYTES)

    for each in found:
        with _with_glob_advice(each, found):
            sample = take_sample(each, reading, rows, is_header, wanted.plain_text)
            yield _opened(_with_rare_columns(sample, wanted, searched, len(found)), wanted)


def open_columns(
    logs: PathsOrFrame,
    reading: Reading,
    needed: Collection[str] = (),
    time: str | None = None,
    beside: Sequence[str] = (),
    choose: Callable[[Inputs], Inputs] = list,
) -> list[Log]:
    """Open logs with all the columns that each has. `Log.schema` gives their names and types.

    JSON Lines and records are read to their end, as any row may bring a new column. Partition folders such as day=3
    give columns too, if they lie below the common folder of `logs` and of the other paths in `beside`. `needed` adds
    nested names such as `user.age`, and partitions above that folder, where they exist. `time` names a column of
    times whose format is to be detected. `choose` picks, among the files found, those to open.
    """
    found, opened = find_files(logs, reading), []
    folders = _partition_columns(found, logs, needed, beside)
    for each in choose(found):
        with _with_glob_advice(each, found):
            opened.append(open_whole(each, reading, needed, time, folders))
    if not any(log.names for log in opened):
        raise discovery.no_columns(opened[0].source)
    return opened


def open_whole(
    file: Found | Frame,
    reading: Reading,
    needed: Collection[str] = (),
    time: str | None = None,
    folders: Sequence[str] = (),
    most_bytes: int | None = None,
) -> Log:
    """`open_columns` for one file. `folders` names the partition columns; `most_bytes` limits the look for others."""
    sample = discovery.guessed_sample(file, reading)
    surveyed = discovery.survey(sample, most_bytes)
    sample = sample.with_fields(surveyed)
    wanted = discovery.all_columns([sample], [name for name in folders if name in sample.source.folders], needed)
    numbers = [name for name in wanted.names if name_key(name) in map(name_key, needed)]
    timed = [name for name in numbers if time and name_key(name) == name_key(time)]
    opened = _opened(sample, replace(wanted, numbers=numbers, times=timed))
    types = {name: typed.as_utf8(column)[0].type for name, column in opened.columns.items()}
    own = dict(zip(opened.log.columns, opened.log.stored, strict=False))
    singles = set()
    if sample.source.is_records:
        singles = {name for name in types if own.get(name) in surveyed.names}
        singles -= {name for name in singles if arrays.is_list(surveyed.field(own[name]).type)}
    types |= {name: arrays.item_type(types[name]) for name in singles}
    return replace(opened.log, singles=frozenset(singles), schema=pa.schema(types))


def guess_columns(logs: PathsOrFrame, reading: Reading) -> tuple[Inputs, WantedColumns]:
    """For `init`: return the files, less any empty ones at the start, and a request for all their sampled columns."""
    found = find_files(logs, reading)
    samples = (discovery.guessed_sample(each, reading) for each in found[:100])
    start, first = next(((at, each) for at, each in enumerate(samples) if each.line_numbers), (0, None))
    if first is None:
        raise discovery.no_columns(discovery.guessed_sample(found[0], reading).source)
    found = found[start:]
    others = [] if first.source.has_schema else evenly_spaced(len(found), SEARCHED_LOGS)[1:]
    samples = (discovery.guessed_sample(found[index], reading) for index in others)
    return found, discovery.all_columns([first, *samples], _partition_columns(found, logs))


def _partition_columns(
    found: Inputs, logs: PathsOrFrame, needed: Collection[str] = (), beside: Sequence[str] = ()
) -> list[str]:
    """The partitions below the folder that the user named, and any `needed` ones above it."""
    if isinstance(logs, Frame):
        return []
    paths = [path for path in found if isinstance(path, str)]
    below = partitions.names(paths, listing.top_folder([*map(str, logs), *beside]))
    return [name for name in partitions.names(paths) if name in below or name_key(name) in map(name_key, needed)]


@contextmanager
def _with_glob_advice(path: Found | Frame, found: Inputs) -> Iterator[None]:
    """If a file fails whose extension differs from all the others', add to the error a glob that leaves it out."""
    try:
        yield
    except DataError as error:
        extensions = Counter(listing.extension(each) for each in found if isinstance(each, str) and each != path)
        if not isinstance(path, str) or not extensions or listing.extension(path) in extensions:
            raise
        pattern = f"{path.rpartition('/')[0]}/*{extensions.most_common(1)[0][0]}"
        raise DataError(
            f"{error} If this file is not a log, give a pattern that leaves it out, such as '{pattern}'."
        ) from None


def _with_rare_columns(
    sample: Sample, wanted: WantedColumns, searched: Callable[[int], pa.Schema], logs: int
) -> Sample:
    """Add the wanted columns that the first JSON objects or records lack, if later rows or other logs have them."""
    for index in () if sample.source.has_schema else evenly_spaced(logs, SEARCHED_LOGS):
        present = (*(sample.header or ()), *sample.inner_names(wanted.names), *sample.source.folders)
        if set(map(name_key, wanted.names)) <= set(map(name_key, present)):
            break
        sample = sample.with_fields(searched(index))
    return sample


def _opened(sample: Sample, wanted: WantedColumns) -> Opened:
    """Match the columns, and settle from the first rows how their numbers and times are read."""
    try:
        log = match(sample, wanted)
    except DataError:
        sample.refuse_sparse()
        raise
    sample = sample.only(range(1 if log.source.reading.pad_rows else len(log.columns), len(log.columns) + 1))
    if sample.table is None:
        columns = {name: sample.column(index) for index, name in enumerate(log.columns) if name}
    else:
        columns = {name: typed.column(sample.table, own) for name, own in log.stored_names.items()}
    columns |= {name: pa.repeat(value or "", len(sample.line_numbers)) for name, value in log.partitions}
    titles = dict(zip(log.columns[::-1], (sample.header or [])[::-1], strict=False))
    unmarked = decimals.unmarked(log.source, {name: columns[name] for name in wanted.numbers})
    from_zero = frozenset(name for name in wanted.times if _counts_from_zero(log.path, name, columns[name]))
    return Opened(replace(log, unmarked=unmarked, from_zero=from_zero), columns, sample.line_numbers, titles)


def _counts_from_zero(path: str, name: str, column: pa.Array) -> bool:
    fix = "`time_format` in a spec, or `format` in a recipe's [[times]]"
    try:
        small = times.counts_from_zero(typed.texts(column))
    except ValueError as error:
        raise DataError(f"{path}: '{name}' {error}. The format is {fix}.") from None
    if small:
        message = f"{path}: '{name}' holds small numbers, taken as seconds. If they are not, give {fix}."
        logging.getLogger("ctrmill").warning(message, extra={"topic": f"seconds:{name}"})
    return small
