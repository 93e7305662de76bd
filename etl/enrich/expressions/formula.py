"""Checks an expression of the spec against the columns, and computes it for batches of rows."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.enrich.columns import ColumnSet, EventColumn
from ctrmill.etl.enrich.expressions import casts, dates, lists, logic, maths, syntax, texts
from ctrmill.etl.enrich.expressions.casts import BIGINT, BOOLEAN, DATE, DOUBLE, INT, NULL, NUMBERS, TEXT, Spelling
from ctrmill.etl.enrich.expressions.syntax import Call, Literal, Name, Node
from ctrmill.etl.enrich.expressions.values import Value
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import cells
from ctrmill.formats.features.times import TimeFormat
from ctrmill.formats.logs.detecting.matching import name_key

FUNCTIONS = logic.FUNCTIONS | maths.FUNCTIONS | texts.FUNCTIONS | dates.FUNCTIONS | lists.FUNCTIONS
STEP_ROWS = 1 << 16  # computed at once, so that a long `case` takes little memory

_LOOKUPS = "[]", "element_at", "try_element_at"  # which also take a member's name or a map's key
_signature = cache(inspect.signature)


def names_in(sql: str | None, heads: bool = True) -> list[str]:
    """The names in an expression, as it writes them. Faults are left to `Formula.of`.

    "a.b" may be a column, or a member of "a". So with `heads`, it gives both names.
    """
    try:
        names = [name.parts for name in _names(syntax.tree_of(sql or "true"))]
    except UsageError:
        return []
    ends = ((parts, end) for parts in names for end in range(1 if heads else len(parts), len(parts) + 1))
    return list(dict.fromkeys(".".join(parts[:end]) for parts, end in ends))


def _names(node: Node) -> Iterator[Name]:
    if isinstance(node, Name):
        yield node
    elif isinstance(node, Call):
        if node.function not in FUNCTIONS:
            raise syntax.unlisted(f"the function {node.function}")
        for argument in node.arguments:
            yield from _names(argument)


def _find(name: Name, columns: ColumnSet) -> tuple[EventColumn, tuple[str, ...]]:
    """The column that a name means, and the members to take from it. Case and punctuation may differ, as in recipes."""
    whole, first = ".".join(name.parts), name.parts[0]
    for wanted, key in ((whole, str), (whole, str.casefold), (first, str), (first, str.casefold), (first, name_key)):
        alike = [each for each in columns if key(each.name) == key(wanted)]
        if len(alike) == 1:
            return alike[0], () if wanted == whole else name.parts[1:]
    raise syntax.unlisted(first) if first.lower().startswith("current_") else UsageError(columns.lacks(first))


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (DataError, UsageError) as error:
        raise type(error)(f"{place}: {error}") from None


@dataclass(frozen=True)
class Formula:
    """A checked expression. It can be pickled, and computing it needs no parser."""

    place: str  # in the spec, such as "columns.rate"
    tree: Node
    named: Mapping[Name, tuple[EventColumn, tuple[str, ...]]]  # what `_find` gives for each name in it
    spelling: Spelling  # of the text that is no column's
    type: pa.DataType

    @staticmethod
    def of(sql: str, columns: ColumnSet, zone: str, place: str, condition: bool = False) -> "Formula":
        """Check an expression, or raise a `UsageError`. A `condition` is cast to a boolean.

        Each text column that it reads as numbers or as times is marked, so that the reader checks its cells. Times
        are read in the format of the log's own time.
        """
        times = next((each.time_format for each in columns if each.time_format), TimeFormat(zone=zone))
        with _blaming(place):
            named = {name: _find(name, columns) for name in _names(syntax.tree_of(sql))}
        formula = Formula(place, syntax.tree_of(sql), named, Spelling(zone, times), BOOLEAN if condition else NULL)
        nulls = {column.slot: pa.nulls(1, column.type) for column in formula.inputs}
        kind = formula.values(pa.record_batch(nulls or {"": pa.nulls(1)})).type
        if condition and kind != BOOLEAN:
            raise UsageError(f"{place}: a condition must be true or false, and this gives {kind}.")
        return replace(formula, type=kind)

    @property
    def inputs(self) -> list[EventColumn]:
        return list(dict.fromkeys(column for column, _ in self.named.values()))

    def values(self, rows: pa.RecordBatch) -> pa.Array:
        """Its value for each row. `rows` has the `inputs` under their slots."""
        found = []
        with _blaming(self.place):
            for start in range(0, len(rows), STEP_ROWS):
                value = self._value(self.tree, rows.slice(start, STEP_ROWS))
                kind = BOOLEAN if self.type == BOOLEAN else DOUBLE if value.kind == NULL else value.kind
                found.append(value.to(kind))
        return found[0] if len(found) == 1 else pa.concat_arrays(found or [pa.array([], self.type)])

    def holds(self, rows: pa.RecordBatch) -> NDArray[np.bool_]:
        """A mask of the rows that meet a condition."""
        return cells.to_mask(self.values(rows).fill_null(False))

    def _value(self, node: Node, rows: pa.RecordBatch) -> Value:
        if isinstance(node, Literal):
            return self._literal(node, len(rows))
        if isinstance(node, Call):
            return self._call(node, rows)
        column, members = self.named[node]
        array = rows[column.slot]
        for name in members:
            array = lists.member(array, name)
        return self._cells(array, None if members else column, ".".join(node.parts))

    def _call(self, node: Call, rows: pa.RecordBatch) -> Value:
        function, given = FUNCTIONS[node.function], list[Value]()
        for each in node.arguments:
            if given and node.function == "in" and isinstance(each, Literal) and each.value is not None:
                given.append(self._literal(each, 1))  # the list may be long, so it is not repeated for each row
            else:
                given.append(self._value(each, rows))
        try:
            _signature(function).bind(*given)
        except TypeError:
            raise syntax.unlisted(f"{node.function} with {len(given)} arguments") from None
        try:
            if node.function in _LOOKUPS and isinstance(key := given[1].literal, str):
                return self._cells(lists.member(given[0].array, key), None, key)
            found = function(*given)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            kinds = ", ".join(str(each.array.type) for each in given)
            raise UsageError(f"{node.function} cannot take ({kinds:.200}): {error!s:.200}") from None
        return found if isinstance(found, Value) else Value(found, self.spelling)

    def _literal(self, node: Literal, rows: int) -> Value:
        value, places = node.value, None
        if isinstance(value, Decimal):
            places, value = min(-int(value.as_tuple().exponent), 18), float(value)
        if type(value) is int and not -(2**63) <= value < 2**63:
            raise UsageError(f"{value!s:.40} does not fit in 64 bits. Put it in quotes, to compare it as text.")
        small = type(value) is int and -(2**31) <= value < 2**31
        return Value(pa.repeat(pa.scalar(value, INT if small else None), rows), self.spelling, value, places=places)

    def _cells(self, stored: pa.Array, column: EventColumn | None, name: str) -> Value:
        """The value of a `column`, or of a member of one. Made text has the decimal mark of the logs beside it."""
        own = column.time_format if column else None
        marks = (each.decimal for each in ([column] if column and column.is_read else self.inputs))
        spelling = Spelling(self.spelling.zone, own or self.spelling.times, next(filter(None, marks), None))
        array = casts.each_item(partial(self._plain, name), stored)

        def reread(kind: pa.DataType) -> pa.Array:
            if column and kind in NUMBERS:
                column.take_as_number(self.place)
            if column and kind in (casts.TIME, DATE) and not own:
                column.take_as_time(self.place, None, partial(casts.plausible_instants, own=spelling.times))
            return casts.each_item(lambda items: casts.convert(items, kind, spelling), array)

        def on_pattern(format: TimeFormat) -> None:
            if column and array.type in (TEXT, *NUMBERS):
                column.take_as_time(self.place, format, format.parse)

        places = stored.type.scale if pa.types.is_decimal(stored.type) and 0 < stored.type.scale <= 18 else None
        return Value(array, self.spelling, None, reread, own is not None, places, on_pattern)

    def _plain(self, name: str, array: pa.Array) -> pa.Array:
        """Turn timestamps and decimals into the types that the functions know."""
        if pa.types.is_timestamp(array.type):
            return casts.read_times(array, self.spelling)
        if not pa.types.is_decimal(array.type):
            return array
        try:  # a direct cast to a double may miss the nearest one
            return array.cast(TEXT).cast(DOUBLE) if array.type.scale else array.cast(BIGINT)
        except pa.ArrowInvalid:
            raise DataError(f"'{name}' holds numbers beyond a bigint. Store it as text, for expressions.") from None
