"""Checks an expression against the columns, and computes it for batches of rows."""

import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial

import pyarrow as pa

from ctrmill.etl.enrich.expressions import casts, dates, lists, logic, maths, syntax, texts
from ctrmill.etl.enrich.expressions.casts import BIGINT, BOOLEAN, DATE, DOUBLE, INT, NULL, NUMBERS, TEXT, Spelling
from ctrmill.etl.enrich.expressions.syntax import Call, Literal, Name, Node
from ctrmill.etl.enrich.expressions.values import Value
from ctrmill.formats.core.columns.arrays import decoded
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import cells
from ctrmill.formats.features.times import Instants, TimeFormat
from ctrmill.formats.logs.detecting.matching import name_key

FUNCTIONS = logic.FUNCTIONS | maths.FUNCTIONS | texts.FUNCTIONS | dates.FUNCTIONS | lists.FUNCTIONS
STEP_ROWS = 1 << 16  # computed at once, so that a long `case` takes little memory

_WIDER = {pa.uint8(): pa.int16(), pa.uint16(): INT, pa.uint32(): BIGINT, pa.uint64(): BIGINT, pa.date64(): DATE}
_WIDER |= {pa.float16(): pa.float32(), pa.large_string(): TEXT, pa.string_view(): TEXT}
_LOOKUPS = "[]", "element_at", "try_element_at"  # which also take a member's name or a map's key
_signature = cache(inspect.signature)

TimeParser = Callable[[pa.Array], Instants]


@dataclass(frozen=True)
class Expression:
    """A checked expression. It can be pickled, and computing it needs no parser."""

    tree: Node
    inputs: tuple[str, ...]  # the columns that it reads, as the schema spells them
    spelling: Spelling
    time_columns: Mapping[str, TimeFormat]
    type: pa.DataType = NULL
    numeric_texts: tuple[str, ...] = ()  # the text columns among `inputs` that it reads as numbers
    time_texts: tuple[tuple[str, TimeParser], ...] = ()  # those of text or numbers that it reads as times, and how

    def evaluate(self, rows: pa.RecordBatch | pa.Table) -> pa.Array:
        """Its value for each row. `rows` has the `inputs`, in the types that `parse` was given."""
        rows = rows.select(self.inputs)
        steps = (rows.slice(at, min(STEP_ROWS, rows.num_rows - at)) for at in range(0, rows.num_rows, STEP_ROWS))
        found = [_Walk(self, step).result() for step in steps] or [pa.array([], self.type)]
        return found[0] if len(found) == 1 else pa.concat_arrays(found)


def names_read(sql: str) -> tuple[str, ...]:
    """The names in an expression as it writes them, with dots before members. Faults are left to `parse`."""
    try:
        return tuple(dict.fromkeys(".".join(name.parts) for name in _names(syntax.tree_of(sql))))
    except UsageError:
        return ()


def parse(
    sql: str,
    columns: pa.Schema,
    zone: str,
    time_columns: Mapping[str, TimeFormat],
    decimal: str | None = None,
    condition: bool = False,
) -> Expression:
    """Check an expression over these columns, or raise a `UsageError` that names the cause.

    `time_columns` are the text or numeric columns that are known to hold times. Any other that is used as a time is
    read in the first one's format. `decimal` is the logs' decimal mark. A `condition` is cast to a boolean.
    """
    tree = syntax.tree_of(sql)
    inputs = tuple(dict.fromkeys(_find(name, columns.names)[0] for name in _names(tree)))
    spelling = Spelling(zone, next(iter(time_columns.values()), TimeFormat(zone=zone)), decimal)
    expression = Expression(tree, inputs, spelling, dict(time_columns), BOOLEAN if condition else NULL)
    nulls = {name: pa.nulls(1, columns.field(name).type) for name in inputs}
    walk = _Walk(expression, pa.record_batch(nulls or {"": pa.nulls(1)}))
    kind = walk.result().type
    if condition and kind != BOOLEAN:
        raise UsageError(f"a condition must be true or false, and this gives {kind}.")
    numbers = tuple(name for name in inputs if name in walk.numeric_texts)
    times = tuple((name, parser) for (name, _), parser in walk.time_texts.items() if name in inputs)
    return replace(expression, type=kind, numeric_texts=numbers, time_texts=times)


def _names(node: Node) -> Iterator[Name]:
    if isinstance(node, Name):
        yield node
    elif isinstance(node, Call):
        if node.function not in FUNCTIONS:
            raise syntax.unlisted(f"the function {node.function}")
        for argument in node.arguments:
            yield from _names(argument)


def _find(name: Name, columns: list[str]) -> tuple[str, tuple[str, ...]]:
    """The column that a name means, and the members to take from it. Case and punctuation may differ, as in recipes."""
    whole, first = ".".join(name.parts), name.parts[0]
    for wanted, key in ((whole, str), (whole, str.casefold), (first, str), (first, str.casefold), (first, name_key)):
        alike = [each for each in columns if key(each) == key(wanted)]
        if len(alike) == 1:
            return alike[0], () if wanted == whole else name.parts[1:]
    if first.lower().startswith("current_"):
        raise syntax.unlisted(first)
    near = difflib.get_close_matches(first, columns, 1)
    hint = f"Did you mean '{near[0]}'?" if near else f"The columns are: {', '.join(columns[:30]):.600}."
    raise UsageError(f"there is no column '{first}'. {hint}")


class _Walk:
    """Computes an expression's tree over one batch, and notes the text columns that it reads as numbers or times."""

    def __init__(self, expression: Expression, rows: pa.RecordBatch | pa.Table) -> None:
        self.expression, self.rows = expression, rows
        self.spelling = replace(expression.spelling, decimal=None)  # of the text that is not a column's
        self.numeric_texts: set[str] = set()
        self.time_texts: dict[tuple[str, TimeFormat], TimeParser] = {}

    def result(self) -> pa.Array:
        value = self.value(self.expression.tree)
        if self.expression.type == BOOLEAN:
            return value.to(BOOLEAN)
        return value.to(DOUBLE) if value.kind == NULL else value.array

    def value(self, node: Node) -> Value:
        if isinstance(node, Literal):
            return self._literal(node, self.rows.num_rows)
        if isinstance(node, Name):
            column, members = _find(node, list(self.expression.inputs))
            array = cells.unchunked(self.rows[column])
            for name in members:
                array = lists.member(array, name)
            return self._column(".".join((column, *members)), array)
        return self._call(node)

    def _call(self, node: Call) -> Value:
        function, given = FUNCTIONS[node.function], list[Value]()
        for each in node.arguments:
            if given and node.function == "in" and isinstance(each, Literal) and each.value is not None:
                given.append(self._literal(each, 1))  # the list may be long, so it is not repeated for each row
            else:
                given.append(self.value(each))
        try:
            _signature(function).bind(*given)
        except TypeError:
            raise syntax.unlisted(f"{node.function} with {len(given)} arguments") from None
        try:
            if node.function in _LOOKUPS and isinstance(given[1].literal, str):
                return self._column("", lists.member(given[0].array, given[1].literal))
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

    def _column(self, name: str, stored: pa.Array) -> Value:
        own = next((each for key, each in self.expression.time_columns.items() if key.lower() == name.lower()), None)
        spelling = replace(self.expression.spelling, times=own or self.spelling.times)
        array = casts.each_item(lambda items: self._plain(name, items), stored)

        def reread(kind: pa.DataType) -> pa.Array:
            if array.type == TEXT and kind in NUMBERS:
                self.numeric_texts.add(name)
            if array.type in (TEXT, *NUMBERS) and kind in (casts.TIME, DATE) and not own:
                self.time_texts[name, spelling.times] = partial(casts.plausible_instants, own=spelling.times)
            return casts.each_item(lambda items: casts.convert(items, kind, spelling), array)

        def on_pattern(format: TimeFormat) -> None:
            if array.type in (TEXT, *NUMBERS):
                self.time_texts.setdefault((name, format), format.parse)

        places = stored.type.scale if pa.types.is_decimal(stored.type) and 0 < stored.type.scale <= 18 else None
        return Value(array, self.spelling, None, reread, own is not None, places, on_pattern)

    def _plain(self, name: str, array: pa.Array) -> pa.Array:
        """A column's values in the nearest of the types that the functions know."""
        array = decoded(array)
        kind = array.type
        if pa.types.is_timestamp(kind):
            return casts.read_times(array, self.spelling)
        if pa.types.is_decimal(kind) and kind.scale:
            return array.cast(TEXT).cast(DOUBLE)  # the direct cast may miss the nearest double
        try:
            wider = BIGINT if pa.types.is_decimal(kind) else _WIDER.get(kind)
            return array if wider is None else array.cast(wider)
        except pa.ArrowInvalid:
            raise DataError(f"'{name}' holds numbers beyond a bigint. Store it as text, for expressions.") from None
