"""Binds an expression of the spec to the columns that it reads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.enrich import expressions
from ctrmill.etl.enrich.columns import Column, Columns
from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import cells


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (DataError, UsageError) as error:
        raise type(error)(f"{place}: {error}") from None


def names_in(sql: str | None) -> list[str]:
    """The names of the columns that an expression may read. "a.b" may be a column, or a member of "a"."""
    written = expressions.names_read(sql) if sql else ()
    return [head for name in written for head in accumulate(name.split("."), "{}.{}".format)]


@dataclass(frozen=True)
class Formula:
    place: str
    expression: expressions.Expression
    inputs: Mapping[str, Column]  # by their names

    @staticmethod
    def of(sql: str, columns: Columns, zone: str, place: str, condition: bool = False) -> "Formula":
        """Check the expression at `place` in the spec, or raise a `UsageError`."""
        named = {column.name: column for column in columns}
        schema = pa.schema({name: column.type for name, column in named.items()})
        formats = {name: column.time_format for name, column in named.items() if column.time_format}
        with _blaming(place):
            numbers = [named[name] for name in expressions.parse(sql, schema, zone, formats).numeric_texts]
            marks = {column.decimal for column in numbers if column.is_read}
            if len(marks) > 1:
                raise UsageError(
                    "it takes numbers from logs that differ in `decimal`. Give each a column, as double(x)."
                )
            expression = expressions.parse(sql, schema, zone, formats, next(iter(marks), None), condition)
        for column in numbers:
            column.take_as_number(place)
        for name, parser in expression.time_texts:
            named[name].take_as_time(place, parser)
        return Formula(place, expression, {name: named[name] for name in expression.inputs})

    def values(self, rows: pa.RecordBatch) -> pa.Array:
        given = arrays.batch_of([rows[column.slot] for column in self.inputs.values()], list(self.inputs), len(rows))
        with _blaming(self.place):
            return self.expression.evaluate(given)

    def holds(self, rows: pa.RecordBatch) -> NDArray[np.bool_]:
        """A mask of the rows that meet a condition."""
        return cells.to_mask(self.values(rows).fill_null(False))
