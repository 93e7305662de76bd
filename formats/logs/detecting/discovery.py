"""Opening logs with no recipe, for `init` and `enrich`: the header is guessed, and every column is read."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import Categories
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying.inspection import (
    SAMPLE_ROWS,
    SEARCHED_LOGS,
    evenly_spaced,
    open_each,
    refuse_sparse,
    sources,
)
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.detecting import decimals, layout
from ctrmill.formats.logs.detecting.layout import is_generic_header
from ctrmill.formats.logs.detecting.matching import TYPED, name_key
from ctrmill.formats.logs.detecting.sample import Sample, take_sample
from ctrmill.formats.logs.finding import listing, partitions
from ctrmill.formats.logs.finding.table_file import Found
from ctrmill.formats.logs.opening.frames import Frame, PathsOrFrame
from ctrmill.formats.logs.opening.log import Log, Reading

GUESS_ROWS = 2000


def _guessed_sample(log: Found | Frame, reading: Reading, rows: int) -> Sample:
    """A sample whose header is found with no recipe to say which names to expect."""
    log = log.head(rows) if isinstance(log, Frame) else log
    sample = take_sample(log, reading, rows, layout.looks_like_names)
    refuse_sparse(sample)
    if not sample.line_numbers or sample.width < 2 - (not sample.source.is_delimited):
        fix = "Check the file, or pass --separator" if sample.source.is_delimited else "Check it"
        raise DataError(f"{sample.source.path} has no rows of two or more columns. {fix}.")
    if reading.header or not sample.source.is_delimited:
        return sample
    first = sample.header or sample.rows[0]
    below = [sample.column(index)[sample.header is None :] for index in range(sample.width)]
    if sample.header:
        named: bool | None = is_generic_header(first) or not layout.repeats_below(first, below)
    else:
        named = layout.differs_from_rows(first, below)
    if named is None:
        raise DataError(
            f"{sample.source.path} starts with {', '.join(first)[:80]!r}, which may be names or values. "
            "Pass --header yes or --header no."
        )
    if named == (sample.header is not None):
        return sample
    return take_sample(log, replace(reading, header="yes" if named else "no"), rows, layout.looks_like_names)


def _own_names(sample: Sample) -> list[str]:
    """Each column's name, or _ for one to skip."""
    path, reading, header = sample.source.path, sample.source.reading, sample.header
    skip, width = reading.skip_columns, max(map(len, sample.rows)) if reading.pad_rows and sample.rows else sample.width
    if reading.names or header is None or (is_generic_header(header) and sample.source.has_schema):
        skip = max(skip, header is not None and header[0] == "" and not reading.names)
        return list(reading.names) or [f"column{number + 1}" for number in range(width - skip)]
    names = [TYPED.sub("", name).strip() or "_" for name in header[skip * (width != len(header) + skip) :]]
    names = [name for name in names if not re.fullmatch(r"_|Unnamed: \d+|__index_level_\d+__", name)]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise DataError(f"{path} has several columns named {repeated[0]!r}. Rename them, or pass --columns.")
    return names


def every_column(
    logs: PathsOrFrame, reading: Reading, needed: Sequence[str] = (), beside: Sequence[str] = ()
) -> tuple[Sequence[Found | Frame], Recipe]:
    """The logs from the first that has rows, and a recipe that reads all columns and partitions as they stand.

    The partitions are those that are `needed`, and those below the folder of the logs and of any `beside` them.
    """
    found, rows = _from_first_with_rows(sources(logs, reading)), GUESS_ROWS
    top = "" if isinstance(logs, Frame) else listing.top_folder([*map(str, logs), *beside])
    first = _guessed_sample(found[0], reading, rows)
    samples = [first]
    if not first.source.has_schema:
        others = evenly_spaced(len(found), SEARCHED_LOGS)[1:]
        samples += [take_sample(found[index], reading, rows, layout.looks_like_names) for index in others]
    names = [name for sample in samples if sample.line_numbers for name in _own_names(sample)]
    taken = set(map(name_key, names))
    paths, wanted = [path for path in found if isinstance(path, str)], set(map(name_key, needed))
    below = partitions.names(paths, top)
    folders = [name for name in partitions.names(paths) if name in below or name_key(name) in wanted]
    names = [
        *(names if reading.names else dict.fromkeys(names)),
        *(name for name in folders if name_key(name) not in taken),
    ]
    positional = first.header is None or reading.names or (is_generic_header(first.header) and first.source.has_schema)
    try:
        fields = Categories(fields=tuple(name for name in names if name != "_"))
        return found, Recipe(columns=tuple(names) if positional else (), categories=(fields,))
    except ValueError as error:
        raise DataError(f"{first.source.path}: {error}. Rename its columns, or pass --columns.") from None


def open_columns(
    logs: PathsOrFrame, reading: Reading | None = None, needed: Sequence[str] = (), beside: Sequence[str] = ()
) -> list[Log]:
    """Logs with no recipe, for `read_raw`. A `needed` name is given to the column that only spells it otherwise."""
    reading = reading or Reading()
    found, recipe = every_column(logs, reading, needed, beside)
    spelled = {name_key(name): name for name in needed if name not in recipe.inputs}
    wanted = set(map(name_key, needed))
    inputs, order = (
        tuple(spelled.get(name_key(name), name) for name in each) for each in (recipe.inputs, recipe.columns)
    )
    recipe, result = Recipe(columns=order, categories=(Categories(fields=inputs),)), []
    for opened in open_each(found, recipe, reading, SAMPLE_ROWS):
        columns = {name: typed.as_utf8(column)[0] for name, column in opened.columns.items()}
        singles = {name for name, column in columns.items() if opened.log.source.is_records and typed.is_single(column)}
        types = {name: arrays.item_type(each.type) if name in singles else each.type for name, each in columns.items()}
        texts = {name: cells.trimmed(typed.texts(columns[name])) for name in columns if name_key(name) in wanted}
        unmarked = decimals.unmarked(opened.log.source, texts)
        result.append(replace(opened.log, singles=frozenset(singles), unmarked=unmarked, schema=pa.schema(types)))
    return result


def _from_first_with_rows(found: Sequence[Found | Frame]) -> Sequence[Found | Frame]:
    """The logs from the first that has any rows."""
    for index, each in enumerate(found[:100]):
        if isinstance(each, Frame) or _has_rows(each):
            return found[index:]
    return found


def _has_rows(path: Found) -> bool:
    try:
        return bool(take_sample(path, Reading(), 2, layout.looks_like_names).line_numbers)
    except DataError:  # for the caller to meet again, with its own flags
        return True
