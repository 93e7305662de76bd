"""Opening logs, by their first rows. An ambiguous file stops here, before any work, with the flag to pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import pyarrow as pa

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying import checks
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.detecting.layout import Row, is_generic_header
from ctrmill.formats.logs.detecting.matching import match, name_key
from ctrmill.formats.logs.detecting.sample import Sample, take_sample
from ctrmill.formats.logs.finding import listing, search
from ctrmill.formats.logs.finding.table_file import Found
from ctrmill.formats.logs.opening import twins
from ctrmill.formats.logs.opening.frames import Frame, PathsOrFrame
from ctrmill.formats.logs.opening.log import Log, Reading

SAMPLE_ROWS = 200
SEARCH_ROWS = 20_000  # of records or JSON, in which a column is looked for that the first rows lack

SEARCHED_LOGS = 16


@dataclass(frozen=True)
class Opened:
    """A log with its first rows."""

    log: Log
    columns: Mapping[str, pa.Array]  # those that are read: text, or a typed log's own types
    lines: Sequence[int]
    titles: Mapping[str, str]  # how its header spells their names


def sources(logs: PathsOrFrame, reading: Reading, *, sidecars: bool = False) -> Sequence[Found | Frame]:
    """The files that patterns and tables stand for, or the frame."""
    if not isinstance(logs, Frame):
        return search.find(logs, reading.where, sidecars=sidecars)
    if reading.where is not None:
        raise UsageError("`where` chooses among partition folders, and a frame has none. Filter the frame itself.")
    return [logs]


def open_logs(logs: PathsOrFrame, recipe: Recipe, reading: Reading | None = None) -> list[Log]:
    """Find the logs, and match each to the recipe. Each warning is given once, for the first log that earns it."""
    reading = reading or Reading()
    return inspect(sources(logs, reading, sidecars=recipe.plain_text), recipe, reading)


def inspect(found: Sequence[Found | Frame], recipe: Recipe, reading: Reading) -> list[Log]:
    """`open_logs`, for logs that have been found already."""
    return inspect_groups([found], recipe, reading)[0]


def inspect_groups(groups: Sequence[Sequence[Found | Frame]], recipe: Recipe, reading: Reading) -> list[list[Log]]:
    """`inspect`, for several groups of logs. A log that is in more than one stays in the last."""
    checked = [check_logs(found, recipe, reading) for found in groups]
    for topic, warning in (each for _, warnings in checked for each in warnings.items()):
        terminal.log.warning(warning, extra={"topic": topic})
    return each_once([logs for logs, _ in checked])


def each_once(groups: Sequence[Sequence[Log]]) -> list[list[Log]]:
    """The groups without repeated logs: see `twins.once`."""
    return twins.once(groups, lambda log: (None if log.source.format == "frame" else log.source.found, log.partitions))


def check_logs(found: Sequence[Found | Frame], recipe: Recipe, reading: Reading) -> tuple[list[Log], dict[str, str]]:
    """Match each log to the recipe, and check its first rows. Returns the logs, and the warnings by topic."""
    checker, opened = checks.LogChecker(), open_each(found, recipe, reading, SAMPLE_ROWS)
    return [checker.check(each.log, each.columns, each.lines) for each in opened], checker.warnings


def open_each(found: Sequence[Found | Frame], recipe: Recipe, reading: Reading, rows: int) -> Iterator[Opened]:
    """Sample the first `rows` of each log, and match its columns to the recipe."""
    known = {name_key(name) for name in (*recipe.inputs, *(reading.names or recipe.columns))}

    def is_header(row: Row) -> bool:
        named = len(known & set(map(name_key, row)))
        return 2 * named > min(len(row), len(recipe.inputs)) + (len(row) == 1 < len(known)) or is_generic_header(row)

    @cache
    def searched(index: int) -> Sample:
        return take_sample(found[index], reading, SEARCH_ROWS, is_header)

    for each in found:
        with _with_glob_advice(each, found):
            head = each.head(rows) if isinstance(each, Frame) else each
            sample = take_sample(head, reading, rows, is_header, recipe.plain_text)
            if not sample.source.has_schema:
                sample = _with_rare_columns(sample, recipe, searched, len(found))
            try:
                log = match(sample, recipe)
            except DataError:
                refuse_sparse(sample)
                raise
            yield _opened(sample, log)


@contextmanager
def _with_glob_advice(path: Found | Frame, found: Sequence[Found | Frame]) -> Iterator[None]:
    """Where a file that fails is not named as most are, the error says how to leave it out."""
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


def refuse_sparse(sample: Sample) -> None:
    """Refuse text in a format such as LIBSVM, by name."""
    if sample.sparse:
        raise DataError(
            f"{sample.source.path} is in the format of {sample.sparse}, which is not read. Save it with one column "
            "for each field; or, to take its cells as they stand, pass --separator ' '."
        )


def _with_rare_columns(sample: Sample, recipe: Recipe, searched: Callable[[int], Sample], logs: int) -> Sample:
    """A column that the first records or objects lack is missing in them, if rows further on or other logs have it."""
    present = set(map(name_key, (*(sample.header or ()), *sample.inner_names, *sample.source.folders)))
    read = recipe.unlabelled() if sample.source.reading.unlabelled else recipe
    absent = set(map(name_key, read.inputs)) - present
    for index in evenly_spaced(logs, SEARCHED_LOGS):
        if absent and (other := searched(index)).table is not None:
            names = [name for name in (*other.table.schema.names, *other.inner_names) if name_key(name) in absent]
            holders = typed.top_columns(names, other.table.schema.names)
            sample = sample.with_absent([other.table.field(name) for name in holders])
            absent -= set(map(name_key, names))
    return sample


def evenly_spaced(count: int, most: int) -> list[int]:
    """At `most` so many indices below `count`, evenly spaced from the first to the last."""
    return sorted({index * (count - 1) // (most - 1) for index in range(most)})


def _opened(sample: Sample, log: Log) -> Opened:
    sample = sample.only(range(1 if log.source.reading.pad_rows else len(log.columns), len(log.columns) + 1))
    if sample.table is None:
        columns = {name: sample.column(index) for index, name in enumerate(log.columns) if name}
    else:
        named = ((name, own) for name, own in zip(log.columns, log.stored, strict=True) if name)
        columns = {name: typed.column(sample.table, own) for name, own in named}
    columns |= {name: pa.repeat(value or "", len(sample.line_numbers)) for name, value in log.partitions}
    titles = dict(zip(log.columns[::-1], (sample.header or [])[::-1], strict=False))
    return Opened(log, columns, sample.line_numbers, titles)
