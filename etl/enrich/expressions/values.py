"""What a part of an expression gives, and the type in which several such values meet.

Text logs have no types. To guess them from the data would turn 007 into 7, and let a later row change an earlier one.
So a text column stays text until a function asks for it in another type, with `Value.to`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich.expressions import casts
from ctrmill.etl.enrich.expressions.casts import BIGINT, BOOLEAN, DATE, DOUBLE, NULL, NUMBERS, TEXT, TIME
from ctrmill.formats.core.columns.arrays import is_list
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features.times import TimeFormat

T = TypeVar("T")


@dataclass(frozen=True)
class Value:
    array: pa.Array  # one entry a row
    spelling: casts.Spelling
    literal: Any = None  # the Python value, if it is written in the expression
    # Set for a column, and for what `coalesce` and the like pick from columns: reads the cells again, in another type.
    reread: Callable[[pa.DataType], pa.Array] | None = None
    is_time: bool = False  # text or numbers that are known to spell times
    places: int | None = None  # of a double that stands for one of Spark's decimals, as 0.5 does
    on_pattern: Callable[[TimeFormat], None] | None = None  # of a column: is told the pattern that it is read by

    @property
    def kind(self) -> pa.DataType:
        """The type of its single values, or of its lists' items."""
        kind = self.array.type
        while is_list(kind):
            kind = kind.value_type
        return kind

    def to(self, kind: pa.DataType) -> pa.Array:
        """Its values, or its lists' items, in this type."""
        own, array = self.kind, self.array
        if own == kind:
            return array
        counted_time = own in NUMBERS and kind in (TIME, DATE)
        if self.reread and (own == TEXT or counted_time):
            return self.reread(kind)
        if counted_time:
            raise UsageError("a computed number is used as a time. Give its unit, as timestamp_seconds(n) does.")
        if kind == TEXT and self.places is not None:
            array = casts.each_item(lambda items: items.cast(pa.decimal128(38, self.places), safe=False), array)
        found = casts.each_item(lambda items: casts.convert(items, kind, self.spelling), array)
        if self.literal is not None and kind in (TIME, DATE) and found.null_count:
            raise UsageError(f"{self.literal!r:.40} is not a time. Write one as '2024-01-31' or '2024-01-31 09:30:00'.")
        return found

    def constant(self, kind: type[T], role: str) -> T:
        """The Python value of an argument that must be written out."""
        if type(self.literal) is not kind:
            needed = "text in quotes" if kind is str else "a whole number"
            raise UsageError(f"the {role} must be written out, as {needed}.")
        return self.literal

    def giving(self, array: pa.Array, places: int | None = None) -> "Value":
        """A value that is computed from this one."""
        return Value(array, self.spelling, places=places)

    def moved(self, move: Callable[[pa.Array], pa.Array]) -> "Value":
        """The same cells in another arrangement, so that a column's text can still be read as numbers."""
        reread = self.reread
        return replace(self, array=move(self.array), literal=None, reread=reread and (lambda kind: move(reread(kind))))


Function: TypeAlias = Callable[..., Any]  # takes a `Value` for each argument, and gives a `Value` or an array


def number_type(*values: Value) -> pa.DataType:
    """The type in which arithmetic takes these values."""
    kinds = {DOUBLE if value.kind == TEXT else value.kind for value in values} - {NULL}
    if other := kinds - set(NUMBERS):
        raise UsageError(f"{other.pop()} is used as a number. Convert it first, with int or unix_timestamp.")
    return max(kinds, key=NUMBERS.index, default=DOUBLE)


def decimal_places(values: Sequence[Value], combine: Callable[[list[int]], int] = max) -> int | None:
    """The places of a result, if Spark would compute it as a decimal: from decimals and whole numbers alone."""
    others = [value.kind for value in values if value.places is None]
    if len(others) == len(values) or not all(pa.types.is_integer(kind) or kind == NULL for kind in others):
        return None
    places = combine([value.places or 0 for value in values])
    return places if places <= 18 else None


def common_type(values: Sequence[Value], compared: bool = False, ordered: bool = False) -> pa.DataType:
    """The type in which values are picked from, or `compared`, or also `ordered`."""
    values = [value for value in values if value.kind != NULL]
    kinds, timed = {value.kind for value in values}, any(value.is_time for value in values)
    all_columns = all(value.reread for value in values if value.kind == TEXT)
    if kinds & {TIME, DATE}:
        return TIME if TIME in kinds or timed else DATE
    if compared and timed and TEXT in kinds and all(value.is_time or value.kind == TEXT for value in values):
        return TIME
    if kinds == {TEXT}:
        return DOUBLE if ordered and all_columns else TEXT
    if len(kinds) < 2:
        return next(iter(kinds), NULL)
    if TEXT in kinds and not (compared or all_columns):
        return TEXT
    if kinds == {TEXT, BOOLEAN}:
        return BOOLEAN
    return number_type(*(value for value in values if not (compared and value.kind == BOOLEAN)))


def merged(values: Sequence[Value], pick: Callable[..., pa.Array], ordered: bool = False) -> Value:
    """Have `pick` make one array of the cells of several values, which it gets in one type."""

    def picked(kind: pa.DataType) -> pa.Array:
        arrays = [None if value.array.type == NULL else value.to(kind) for value in values]
        shape = next((array.type for array in arrays if array is not None), kind)
        return pick(*(pa.nulls(len(values[0].array), shape) if array is None else array for array in arrays))

    computed = [value for value in values if value.literal is None and value.kind != NULL]
    reread = picked if computed and all(value.reread for value in computed) else None
    array, timed = picked(common_type(values, ordered, ordered)), any(value.is_time for value in values)
    return Value(array, values[0].spelling, None, reread, timed, decimal_places(values))


def compare(test: Callable[..., pa.Array], *values: Value, ordered: bool = False) -> pa.Array:
    """Apply a test to values in their common type. Text beside a bigint is exact, so that long ids do not collide."""
    kind, kinds = common_type(values, True, ordered), {value.kind for value in values}
    arrays = [value.to(BOOLEAN if kind == NULL else kind) for value in values]
    found = test(*arrays)
    if kind == DOUBLE and {TEXT, BIGINT} <= kinds:
        long = casts.with_numpy(lambda numbers: abs(numbers) >= casts.EXACT, arrays[0])
        if long.true_count:
            return pc.coalesce(casts.only(long, test(*(value.to(BIGINT) for value in values))), found)
    return found
