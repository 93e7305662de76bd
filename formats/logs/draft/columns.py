"""Gathers the sampled columns that a recipe is drafted from, with nested ones flattened."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.detecting import decimals
from ctrmill.formats.logs.detecting.matching import TYPED, name_key
from ctrmill.formats.logs.source import Opened

MAX_POSITIONS = 500  # of a list whose items become fields of their own

_EMPTY = cells.HIVE_NULL, "NULL", "null", "<NA>", "#N/A", "N/A", "nan", "NaN"
_EMPTY_AMONG_NUMBERS = "NA", "None", "n/a"  # among words, each may be a value: Namibia is NA
_SIDE_BY_SIDE = r"(deep|wide)?(sparse|cats?|categorical)(fields|features|ids)?|feat(ure)?(ids|idx|index)"


@dataclass(frozen=True)
class SampledColumn:
    """One column of the sampled logs, and the views of it that the guesses look at."""

    name: str
    parts: Sequence[pa.Array]  # from each sampled log
    decimal: str | None = None
    declared: str = ""  # the type that its header gives, as token_seq in tags:token_seq

    @cached_property
    def kind(self) -> pa.DataType:
        """Its Arrow type, from the logs in which it has values."""
        filled = [part.type for part in self.parts if part.null_count < len(part)]
        return next(filter(arrays.is_list, filled), filled[0]) if filled else pa.string()

    @property
    def is_scalar(self) -> bool:
        return not pa.types.is_nested(self.kind)

    @cached_property
    def written(self) -> pa.StringArray:
        """Its cells as trimmed text. `texts` has "" for the missing ones, and `filled` leaves those out."""
        return cells.trimmed(pa.concat_arrays([typed.texts(part) for part in self.parts]))

    @cached_property
    def missing(self) -> tuple[str, ...]:
        """The ways in which it spells an empty cell."""
        if not self.is_scalar:
            return ()
        among_numbers = not np.isinf(cells.numbers(self.written)).any()
        spellings = pa.array([*_EMPTY, *_EMPTY_AMONG_NUMBERS * among_numbers])
        return tuple(spellings.filter(pc.is_in(spellings, self.written)).to_pylist())

    @cached_property
    def texts(self) -> pa.StringArray:
        return cells.blanked(self.written, self.missing)

    @cached_property
    def filled(self) -> pa.StringArray:
        return self.texts.filter(pc.not_equal(self.texts, ""))

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        return cells.numbers(self.texts, self.decimal if cells.may_need_decimal(self.kind) else None)

    @cached_property
    def present(self) -> NDArray[np.float64]:
        """The `numbers` that are neither missing nor unreadable."""
        return self.numbers[np.isfinite(self.numbers)]

    @property
    def numeric(self) -> bool:
        return self.is_scalar and len(self.present) > 50 * int(np.isinf(self.numbers).sum())

    @property
    def unique(self) -> bool:
        return len(self.texts) >= 50 and len(self.texts.unique()) > 0.99 * len(self.texts)

    @property
    def words(self) -> list[str]:
        return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", self.name)]

    def only(self, rows: NDArray[np.bool_]) -> "SampledColumn":
        """A column of single values, cut down to these rows."""
        decimal = self.decimal if cells.may_need_decimal(self.kind) else None
        return self if rows.all() else SampledColumn(self.name, [self.written.filter(rows)], decimal)

    def lengths(self) -> "SampledColumn":
        """A column of lists, as the number of items in each."""
        parts = [pc.list_value_length(own) if arrays.is_list(own.type) else pa.nulls(len(own)) for own in self.parts]
        return SampledColumn(self.name, parts)

    def name_has(self, pattern: str) -> bool:
        """Whether any word of its name matches."""
        return any(re.fullmatch(pattern, word) for word in self.words)

    def name_is(self, pattern: str) -> bool:
        """Whether its whole name matches."""
        return bool(re.fullmatch(pattern, name_key(self.name)))

    def share(self, pattern: str) -> float:
        """The share of its filled cells that match."""
        return float(cells.matches(self.filled, pattern).mean()) if len(self.filled) else 0.0


def gather(logs: Sequence[Opened], named: bool) -> list[SampledColumn]:
    """Join the samples, by column. If they are `named`, a struct gives its members, and a list of fields each."""
    first, source = logs[0], logs[0].log.source
    found: list[SampledColumn] = []
    for name in first.columns:
        parts = [each.columns.get(name, pa.nulls(len(each.lines))) for each in logs]
        declared = TYPED.search(first.titles.get(name, ""))
        column = SampledColumn(name, parts, source.reading.decimal, declared[0].strip(": ").lower() if declared else "")
        found += _flat(column, source.is_records) if named else [column]
    for column in found:
        _check_decimal_mark(column, source.path)
    return found


def _inner(column: SampledColumn, own: str, name: str) -> SampledColumn:
    parts = [typed.column(pa.record_batch({column.name: part}), column.name + own) for part in column.parts]
    return SampledColumn(column.name + name, parts, column.decimal)


def _flat(column: SampledColumn, records: bool) -> Iterator[SampledColumn]:
    """The column, or else the plain columns inside it: its members, or the items of a list of fixed length."""
    if members := dict.fromkeys(name for part in column.parts for name in typed.members(part)):
        for name in members:
            inner = _inner(column, f".{name}", f".{name}")
            yield from [inner] if arrays.is_list(column.kind) else _flat(inner, records)
    elif not (arrays.is_list(column.kind) and typed.is_plain(column.kind)):
        yield column
    elif (sizes := list_lengths(column)) <= {1} or (records and sizes <= {0, 1}):
        yield _inner(column, "[0]", "")
    elif len(sizes) == 1 and (places := _fields_side_by_side(column, max(sizes))):
        yield from places
    else:
        yield column


def list_lengths(column: SampledColumn) -> set[int]:
    """The different lengths that a column's lists have."""
    return {size for part in column.parts for size in np.unique(typed.lengths(part.drop_null())).tolist()}


def _fields_side_by_side(column: SampledColumn, length: int) -> list[SampledColumn]:
    """The places of a list of fixed length, if each holds another field's values, as in our own `sparse`."""
    if not 1 < length <= MAX_POSITIONS or pa.types.is_floating(arrays.item_type(column.kind)):
        return []
    places = [_inner(column, f"[{index}]", f"_{index}") for index in range(length)]
    # Half the rows of a place show how many of its values come again, to compare its neighbour with.
    own, others = 0, 0
    for one, other in pairwise(places):
        half = len(one.texts) // 2
        own += pc.is_in(one.texts[half:], one.texts[:half]).true_count
        others += pc.is_in(one.texts[half:], other.texts[:half]).true_count
    apart = column.name_is(_SIDE_BY_SIDE) or (own >= 20 and 5 * others < own)
    quantities = column.name_has("dense|num|numeric|numerical")
    declared = "float" if quantities else "token"
    return [SampledColumn(each.name, each.parts, declared=declared) for each in places] if apart or quantities else []


def _check_decimal_mark(column: SampledColumn, path: str) -> None:
    if column.decimal or not column.is_scalar or column.numeric or column.declared.startswith("token"):
        return
    spellings = (SampledColumn(column.name, column.parts, mark) for mark in ("comma", "point"))
    if column.share(r",|^-?\d\d?[ '\x{a0}\x{202f}]\d{3}") and any(other.numeric for other in spellings):
        raise DataError(f"{path}: '{column.name}' holds numbers with commas or spaces. {decimals.ADVICE}")
