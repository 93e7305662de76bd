"""Finds which columns a log has, where the caller names none."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.groups import MAX_COLUMNS
from ctrmill.formats.logs.decoding import common_types, json_lines, typed, typed_files
from ctrmill.formats.logs.detecting import layout
from ctrmill.formats.logs.detecting.matching import TYPED, WantedColumns, name_key
from ctrmill.formats.logs.detecting.sample import Sample, take_sample
from ctrmill.formats.logs.finding.table_file import Found
from ctrmill.formats.logs.opening import lines
from ctrmill.formats.logs.opening.frames import Frame
from ctrmill.formats.logs.opening.log import LogFile, Reading

GUESS_ROWS = 2000


def no_columns(source: LogFile) -> DataError:
    """Make the error for a log in which no table was found."""
    fix = "Check the file, or pass --separator" if source.is_delimited else "Check it"
    return DataError(f"{source.path} has no rows of two or more columns. {fix}.")


def guessed_sample(log: Found | Frame, reading: Reading) -> Sample:
    """Sample a log, and guess from the rows alone whether the first is a header. If that is unclear, raise an error."""
    sample = take_sample(log, reading, GUESS_ROWS, layout.looks_like_names)
    sample.refuse_sparse()
    if sample.rows and sample.width < 2 and not reading.separator:
        raise no_columns(sample.source)
    if reading.header or not sample.rows:
        return sample
    first = sample.header or sample.rows[0]
    below = [sample.column(index)[sample.header is None :] for index in range(sample.width)]
    if sample.header:
        named: bool | None = layout.is_generic_header(first) or not layout.repeats_below(first, below)
    else:
        named = layout.differs_from_rows(first, below)
    if named is None:
        raise DataError(
            f"{sample.source.path} starts with {', '.join(first)[:80]!r}, which may be names or values. "
            "Pass --header yes or --header no."
        )
    if named == (sample.header is not None):
        return sample
    return take_sample(log, replace(reading, header="yes" if named else "no"), GUESS_ROWS, layout.looks_like_names)


def all_columns(samples: Sequence[Sample], folders: Sequence[str], needed: Collection[str] = ()) -> WantedColumns:
    """Ask for all the samples' columns, the partitions in `folders`, and the `needed` names that reach inside columns.

    A column takes the spelling of a `needed` name that matches it. Unnamed ones are column1, column2 and so on.
    """
    first = samples[0]
    own = [name for sample in samples if sample.header or sample.rows for name in _own_names(sample)]
    taken = set(map(name_key, own))
    names = [*own, *(name for name in folders if name_key(name) not in taken)]
    inner = [name for name in first.inner_names(needed) if name in needed]
    spelled = {name_key(name): name for name in needed if name not in (*names, *inner)}
    names = [spelled.get(name_key(name), name) for name in names]
    wanted = tuple(name for name in dict.fromkeys([*names, *inner]) if name != "_")
    return WantedColumns(wanted, tuple(names) if _is_unnamed(first) else ())


def _is_unnamed(sample: Sample) -> bool:
    """Whether the columns go by their order: there is no header, it is like _c0,_c1, or --columns replaces it."""
    header, source = sample.header, sample.source
    return bool(source.reading.names or header is None or (layout.is_generic_header(header) and source.has_schema))


def _own_names(sample: Sample) -> list[str]:
    """The names of a log's columns, without those of pandas's index."""
    path, reading, header = sample.source.path, sample.source.reading, sample.header
    skip, width = reading.skip_columns, max(map(len, sample.rows)) if reading.pad_rows and sample.rows else sample.width
    if header is None or _is_unnamed(sample):
        skip = max(skip, header is not None and header[0] == "" and not reading.names)
        return list(reading.names) or [f"column{number + 1}" for number in range(width - skip)]
    names = [TYPED.sub("", name).strip() or "_" for name in header[skip * (width != len(header) + skip) :]]
    names = [name for name in names if not re.fullmatch(r"_|Unnamed: \d+|__index_level_\d+__", name)]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise DataError(f"{path} has several columns named {repeated[0]!r}. Rename them, or pass --columns.")
    return names


def survey(sample: Sample, most_bytes: int | None = None) -> pa.Schema:
    """Read JSON Lines or records to their end, or for about `most_bytes`, and return all the columns that rows have.

    A feature of records is a single value here if no record holds more. For any other log, the schema is empty.
    """
    source, found = sample.source, pa.schema([])
    if source.json is not None:
        found = source.json
        for block in lines.blocks(source, lines.chunks(source), 0, most_bytes):
            found = json_lines.widened(found, block.rows)
    elif source.is_records:
        for schema in _record_schemas(source, most_bytes):
            found = common_types.common_schema(found, schema)
    if len(found) > MAX_COLUMNS:
        raise DataError(f"{source.path} has over {MAX_COLUMNS:,} columns, the limit. Put rare keys in one object.")
    return found


def _record_schemas(source: LogFile, most_bytes: int | None) -> Iterator[pa.Schema]:
    size = 0
    for batch in typed_files.batches(source, slice(None), None):
        lists = zip(batch.schema.names, (typed.as_utf8(each)[0] for each in batch.columns), strict=True)
        yield pa.schema({name: arrays.item_type(own.type) if typed.is_single(own) else own.type for name, own in lists})
        if most_bytes and (size := size + batch.nbytes) > most_bytes:
            return
