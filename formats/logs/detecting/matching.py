"""Matches the columns that a caller wants to a file's own: by the header's names, or with none, by position."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.logs.detecting.layout import Row, is_generic_header
from ctrmill.formats.logs.detecting.sample import Sample
from ctrmill.formats.logs.opening.log import ENOUGH_ROWS, Log

T = TypeVar("T")

# The end of a name that gives its type, as in RecBole's price:float and tags:token_seq.
TYPED = re.compile(
    r"(?i)(?<=.): ?(token|float\d*|double|u?int\d*|integer|long|str|string|bool|boolean)(_seq|\[\])?\s*$"
)

_FIT = "Check that the recipe is for these logs (`ctrmill init` drafts one)"
UNLABELLED = "Logs without labels are for `predict`, or `prepare --unlabelled --vocabulary DATASET`"


class AbsentColumns(DataError):
    """A log's header lacks the columns `names`. `facts` is the message without its advice on the recipe."""

    def __init__(self, message: str, names: Sequence[str] = (), facts: str = "") -> None:
        super().__init__(message)
        self.names, self.facts = names, facts


def name_key(name: str) -> str:
    """A column's name, normalised for matching: with no case, accents, punctuation or type suffix."""
    if name.isascii() and name.isalnum():
        return name.lower()
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", TYPED.sub("", name)).casefold()) or name.strip()


@dataclass(frozen=True)
class WantedColumns:
    """The columns to read from a log, with optional hints for detecting its header, column order and formats."""

    names: tuple[str, ...]  # the columns to read
    order: tuple[str, ...] = ()  # all columns of a log that has no header; `_` skips one
    outcomes: Collection[str] = ()  # the labels, targets and weight, which an unlabelled log lacks
    # For each label, a function that marks the cells which cannot be one.
    labels: Mapping[str, Callable[[pa.StringArray], NDArray[np.bool_]]] = field(default_factory=dict)
    numbers: Collection[str] = ()  # the columns whose decimal mark matters
    times: Collection[str] = ()  # the columns of times that have no format
    plain_text: bool = False  # running text, for word2vec: the only column is the list of each line's words

    @cached_property
    def _known(self) -> set[str]:
        return {name_key(name) for name in (*self.names, *self.outcomes, *self.order)}

    def is_header(self, row: Row) -> bool:
        """Whether a row is a header: over half its cells are wanted, it has over half the names, or it is like _c0."""
        named, read = len(self._known & set(map(name_key, row))), len({*self.names, *self.outcomes})
        return 2 * named > min(len(row), read) + (len(row) == 1 < len(self._known)) or is_generic_header(row)


def match(sample: Sample, wanted: WantedColumns) -> Log:
    """Return a `Log` that says which column of the sampled file, or which partition folder, has each wanted name.

    Raises `DataError` if a name is absent or repeated, or if the rows have the wrong number of cells.
    """
    source, reading, header = sample.source, sample.source.reading, sample.header
    read = set(wanted.names)
    if not (header or sample.line_numbers):
        return Log(source, wanted.names, wanted.names)
    folders = renamed(source.folders, wanted.names)
    inner = renamed({name: name for name in sample.inner_names(read)}, wanted.names)
    foreign = reading.header == "yes" and not set(map(name_key, read)) & set(map(name_key, header or ()))
    if header is None or reading.names or foreign or (is_generic_header(header) and not read <= {*header, *folders}):
        if not source.has_schema:
            raise DataError(f"{source.path} has its columns in no fixed order, so the recipe must use their names.")
        names = _by_position(sample, wanted, folders)
    else:
        names = _by_name(sample, header, wanted, {*folders, *inner})
    inner = {name: own for name, own in inner.items() if name not in names}
    names += inner
    folders = {name: value for name, value in folders.items() if name not in names}
    if absent := [name for name in wanted.names if name not in (*names, *folders)]:
        raise DataError(f"{source.path}: --columns lacks {_some(absent)}, which the recipe reads.")
    if repeated := [name for name, times in Counter(names).items() if times > 1 and name in read]:
        raise DataError(f"{source.path} has several columns named {_some(repeated)}. Rename them, or pass --columns.")
    stored = () if source.is_delimited else (*(header or ()), *inner.values())
    columns = tuple(name if name in read else "" for name in names)
    return Log(source, columns, stored, tuple(sorted(folders.items())), frozenset(inner))


def renamed(found: Mapping[str, T], names: Iterable[str]) -> dict[str, T]:
    """Look up each of `names` in `found`, exactly or else by `name_key`. Those that are absent are left out."""
    folded = {name_key(name): value for name, value in found.items()}
    return {name: found.get(name, folded[name_key(name)]) for name in names if name_key(name) in folded}


def _some(names: Sequence[str]) -> str:
    return ", ".join(f"'{name:.40}'" for name in names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")


def _by_name(sample: Sample, header: Row, wanted: WantedColumns, elsewhere: Collection[str]) -> list[str]:
    """Each column's name, from the header, as `wanted` spells it. The names in `elsewhere` need not be there."""
    path, skip = sample.source.path, sample.source.reading.skip_columns
    names = [name.strip() for name in header]
    if sample.width == len(names) + skip:  # R writes no name above its row names
        names = [""] * skip + names
    names[:skip] = [""] * len(names[:skip])
    exact = set(names)
    by_folded = {name_key(name): name for name in wanted.names if name not in exact}
    read = set(wanted.names)
    names = [name if name in read else by_folded.get(name_key(name), name) for name in names]
    found = set(names)
    if absent := [name for name in wanted.names if name not in found and name not in elsewhere]:
        near = difflib.get_close_matches(absent[0], found - read, n=1)
        lack = f"{path} has no column {_some(absent)}{f', though it has {near[0]!r}' if near else ''}."
        facts = f"{lack} Its columns are {_some(list(filter(None, names)))}."
        message = f"{lack} {UNLABELLED}." if set(absent) <= set(wanted.outcomes) else f"{facts} {_FIT}."
        raise AbsentColumns(
            message + " Or name its columns in order with --columns." * sample.source.has_schema, absent, facts
        )
    if sample.width == len(names) + 1 and _ends_empty(sample):
        return [*names, ""]
    if sample.width == len(names) - 1 and not names[-1]:
        return names[:-1]
    if sample.width > len(names) and len(sample.rows) >= ENOUGH_ROWS:
        raise DataError(
            f"{path}: its header has {len(names)} fields, but most rows have {sample.width}. If they start with row "
            f"numbers, pass --skip-columns {sample.width - len(names)}; if values hold the separator, quote them."
        )
    _check_trimmed(sample, len(names))
    return names


def _ends_empty(sample: Sample) -> bool:
    """Whether every row ends with a separator, and so with an empty cell."""
    return not any(row[-1].strip() for row in sample.rows)


def _check_trimmed(sample: Sample, width: int) -> None:
    """Refuse a log whose short rows seem to have lost their empty last cells, unless --pad-rows is given."""
    short = [line for line, row in zip(sample.line_numbers, sample.rows, strict=False) if len(row) < width]
    habit = len(short) >= ENOUGH_ROWS and all(row[-1] for row in sample.rows)
    if habit and not sample.source.reading.pad_rows:
        raise DataError(
            f"{sample.source.path}: {len(short)} of the first {len(sample.rows)} rows, from line {short[0]}, have "
            f"under {width} fields, and none ends in an empty one. If trailing tabs or separators were trimmed, pass "
            "--pad-rows to read the absent cells as missing."
        )


def _label_share(sample: Sample, names: Sequence[str], wanted: WantedColumns) -> float:
    """The share of rows that hold labels where these names put them."""
    valid = [~bad(sample.column(names.index(name))) for name, bad in wanted.labels.items() if name in names]
    return float(np.all(valid, axis=0).mean()) if valid and sample.line_numbers else 1.0


def _by_position(sample: Sample, wanted: WantedColumns, folders: Collection[str]) -> list[str]:
    """Each column's name, from the order in --columns or in `wanted`, and "" for one to skip."""
    path, reading = sample.source.path, sample.source.reading
    order = reading.names or wanted.order
    if not order:
        raise DataError(
            f"{path} has no header that names the recipe's columns ({_some(wanted.names)}); it starts with "
            f"{_some(sample.header or sample.rows[0])}. {_FIT}, or name the columns in order with --columns."
        )
    index = sample.header is not None and sample.header[0] == "" and sample.width == len(order) + 1  # pandas's
    names = [""] * max(reading.skip_columns, index) + list(order)
    own = [name for name in names if name not in folders]  # Hive keeps partition columns out of the files
    if max(map(len, sample.rows), default=sample.width) <= len(own) < len(names):
        unlabelled = reading.unlabelled and _label_share(sample, own, wanted) <= 0.9
        names = names if unlabelled and sample.width == len(names) - len(wanted.outcomes) else own
    bare = [name for name in names if name not in wanted.outcomes]
    width = max(map(len, sample.rows)) if reading.pad_rows and sample.rows else sample.width
    labelled = _label_share(sample, names, wanted) > 0.9
    if reading.unlabelled and width <= len(bare) and not (reading.pad_rows and labelled):
        names, labelled = bare, True
    elif width == len(names) + 1 and sample.source.is_delimited and _ends_empty(sample) and labelled:
        names = [*names, ""]
    full = any(len(row) == len(names) for row in sample.rows)
    if width == len(names) or (
        sample.source.is_delimited and (full or (reading.pad_rows and width < len(names))) and labelled
    ):
        _check_trimmed(sample, len(names))
        _check_first_row(sample, names, wanted)
        if reading.unlabelled and not labelled and names[reading.skip_columns] not in wanted.outcomes:
            raise DataError(f"{path} has no labels where the recipe puts them. Name its columns with --columns.")
        return names
    if full and len(sample.rows) < ENOUGH_ROWS:
        return names
    raise DataError(f"{path} has {width} fields a row, and {len(names)} are expected. {_advice(sample, names, wanted)}")


def _advice(sample: Sample, names: list[str], wanted: WantedColumns) -> str:
    """The likeliest fix for rows that have another number of cells than `names`."""
    extra = sample.width - len(names)
    if extra > 0 and not wanted.outcomes:  # no label shows where the columns lie
        return (
            f"It starts with {_some(sample.header or sample.rows[0])}. Say in their order which are {_some(names)}, "
            "with --columns, and _ for each of the others. If that row holds names, also pass --header yes."
        )
    if extra > 0 and _label_share(sample, [""] * extra + names, wanted) > 0.9:
        skip = sample.source.reading.skip_columns + extra
        return f"If each starts with a row number or an id, pass --skip-columns {skip}; or name them with --columns."
    if extra < 0 and sample.width > 1 and _label_share(sample, names, wanted) > 0.9 and sample.source.is_delimited:
        return "If trailing tabs or separators were trimmed, pass --pad-rows; otherwise check the recipe."
    if -extra == len(wanted.outcomes) and sample.width > 1:
        return f"It seems to have no label. {UNLABELLED}."
    return f"{_FIT}, and --separator; or name the columns with --columns."


def _check_first_row(sample: Sample, names: list[str], wanted: WantedColumns) -> None:
    """Refuse a first row that looks like a header with other names than the recipe's: the order may differ too."""
    if sample.header is not None or sample.source.reading.header or len(sample.rows[0]) != len(names):
        return
    first = dict(zip(names, sample.rows[0], strict=True))
    typed = first.keys() & {*wanted.outcomes, *wanted.numbers}
    words = {name for name in typed if re.match(r"\s*[^\W\d]", first[name]) and first[name] not in cells.NULLS}
    good = {
        name
        for name in wanted.labels
        if words and name in typed and not wanted.labels[name](pa.array([first[name]]))[0]
    }
    if len(others := typed - good) > 1 and others <= words:
        raise DataError(
            f"{sample.source.path} starts with names that are not the recipe's: {_some(sample.rows[0])}. If its "
            "columns are in the recipe's order, pass --header yes; if not, also name them with --columns."
        )
