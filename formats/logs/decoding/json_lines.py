"""Parses JSON Lines into Arrow batches.

Arrow reads lines that have the expected types. Python's parser reads the stretches that it cannot: those with a bad
line, or with a value of another type.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import json as arrow_json

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import MAX_COLUMNS
from ctrmill.formats.logs.decoding import common_types, text, typed
from ctrmill.formats.logs.opening.log import ENOUGH_ROWS

MAX_DEPTH = 8  # what is nested deeper is read as text
MAX_NESTING = 200  # a line that is nested deeper is bad. Python's own limit differs between its versions
STRETCH_ROWS = 4096

_OBJECT = r"^\s*\{"
_EXACT = 2**53  # floats hold all whole numbers below this


def _too_deep(line: bytes) -> bool:
    if line.count(b"[") + line.count(b"{") <= MAX_NESTING:
        return False
    marks = np.frombuffer(re.sub(rb'"(?:[^"\\]++|\\.)*+"?|[^][{}"]++', b"", line), np.uint8)
    return bool(np.where(np.isin(marks, list(b"[{")), 1, -1).cumsum().max(initial=0) > MAX_NESTING)


def _object(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if not _too_deep(line) and isinstance(found := json.loads(line.decode()), dict):
            if b"\\ud" in line.lower():
                json.dumps(found, ensure_ascii=False).encode()  # fails on half of a surrogate pair
            return found
    return None


def is_whole_table(line: bytes) -> bool:
    """Whether the object holds a table's columns, or its `columns` and `data`, as pandas's `to_json` writes them."""
    found = _object(line) or {}
    sizes = {len(value) if isinstance(value, dict | list) else 0 for value in found.values()}
    shapes = {tuple(value) if isinstance(value, dict) else () for value in found.values()}
    by_columns = len(found) > 1 and len(sizes) == len(shapes) == 1 and max(sizes) >= ENOUGH_ROWS
    return by_columns or (isinstance(found.get("data"), list) and bool({"columns", "schema"} & set(found)))


def as_text(value: Any) -> str | None:
    """Spell a parsed value as `cells.text` would: 7.0 as 7, and NaN as missing. A list or an object stays JSON."""
    if isinstance(value, float):
        return None if value != value else str(int(value) if value.is_integer() and abs(value) < 2**63 else value)
    return value if value is None or type(value) is str else str(value) if type(value) is int else json.dumps(value)


def _scalars(values: list[Any]) -> pa.Array:
    """Python values as a column of their one type; of floats, if they are all numbers; or else of text."""
    kinds = set(map(type, values)) - {type(None)}
    if not kinds & {dict, list} and (len(kinds) <= 1 or kinds == {int, float}):
        with suppress(OverflowError, pa.ArrowInvalid):  # a whole number that the type cannot hold
            return pa.array(values)
    return pa.array(list(map(as_text, values)), pa.string())


def _mostly_nested(values: list[Any], kinds: Any) -> bool:
    return 2 * sum(isinstance(value, kinds) for value in values) > sum(map(bool, values))


def _array(values: list[Any], like: pa.DataType, depth: int) -> pa.Array:
    """Python values as structs, lists or single values: as `like` is, or if that is null, as most of them are."""
    if pa.types.is_struct(like) or (like == pa.null() and depth < MAX_DEPTH and _mostly_nested(values, dict)):
        objects = [value if isinstance(value, dict) else {} for value in values]
        absent = pa.array([not isinstance(value, dict) for value in values], pa.bool_())
        members = _columns(objects, None if like == pa.null() else pa.schema(list(like)), depth + 1)
        if members:
            return pa.StructArray.from_arrays(list(members.values()), list(members), mask=absent)
        return _scalars([value or None for value in values])
    if depth >= MAX_DEPTH or not any(isinstance(value, list) for value in values):
        return _scalars(values)
    lists = [value if isinstance(value, list) else [] if value is None else [value] for value in values]
    if not depth:  # a longer list rejects its row, so the rest of it is not needed
        lists = [each[: cells.MAX_ITEMS + 1] for each in lists]
    items, item = list(chain.from_iterable(lists)), arrays.item_type(like)
    nested = {dict, list} & set(map(type, items)) and (
        pa.types.is_nested(item) or (item == pa.null() and _mostly_nested(items, dict | list))
    )
    absent, offsets = np.array([value is None for value in values]), arrays.offsets_of(np.array(list(map(len, lists))))
    return arrays.join_lists(_array(items, item, depth + 1) if nested else _scalars(items), offsets, absent)


def _columns(rows: Sequence[dict[str, Any]], like: pa.Schema | None, depth: int) -> dict[str, pa.Array]:
    if like is None:
        names = list(dict.fromkeys(name for row in rows for name in row))
        if len(names) > common_types.MAX_MEMBERS and depth:  # its keys are data, and not the names of columns
            return {}
        like = pa.schema(dict.fromkeys(names[: MAX_COLUMNS + 1], pa.null()))
    return {each.name: _array([row.get(each.name) for row in rows], each.type, depth) for each in like}


def parse(rows: pa.BinaryArray, like: pa.Schema | None = None) -> tuple[pa.RecordBatch, NDArray[np.bool_]]:
    """The lines that hold an object, in the types that they show, and a mask of the other lines.

    It has all their columns, or only those that the schema of earlier lines has.
    """
    found = [_object(line) for line in rows.to_pylist()]
    objects = [each for each in found if each is not None]
    columns = _columns(objects, like, 0)
    batch = arrays.batch_of(list(columns.values()), list(columns), len(objects))
    return batch, np.array([each is None for each in found], bool)


def _may_be_rounded(column: pa.Array) -> bool:
    """Whether reading it as floats may have merged two long ids."""
    if pa.types.is_struct(column.type):
        return any(map(_may_be_rounded, column.flatten()))
    if arrays.is_list(column.type):
        return _may_be_rounded(column.flatten())
    return column.type == pa.float64() and bool(pc.any(pc.greater_equal(pc.abs(column), float(_EXACT))).as_py())


def _read_with_arrow(rows: pa.BinaryArray, schema: pa.Schema, others: str = "ignore") -> pa.RecordBatch | None:
    """The lines in this schema, or None if any does not fit. With `others` "error", a new key does not fit."""
    if text.not_utf8(rows).any() or not cells.matches(rows, _OBJECT).all():
        return None
    content = arrays.string_content(rows)
    with suppress(pa.ArrowException):
        table = arrow_json.read_json(
            pa.BufferReader(content),
            arrow_json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            arrow_json.ParseOptions(schema, unexpected_field_behavior=others),
        )
        (batch,) = table.combine_chunks().to_batches()
        if len(batch) == len(rows) and not any(map(_may_be_rounded, batch.columns)):
            return batch
    return None


def batches(rows: pa.BinaryArray, schema: pa.Schema) -> Iterator[tuple[pa.RecordBatch, NDArray[np.bool_]]]:
    """Parse the lines, in one or more stretches as `parse` gives them. `schema` has the columns and likely types."""
    if (batch := _read_with_arrow(rows, schema)) is not None:
        yield batch, np.zeros(len(rows), bool)
        return
    for start in range(0, len(rows), STRETCH_ROWS):
        stretch = rows[start : start + STRETCH_ROWS]
        batch, bad = _read_with_arrow(stretch, schema), np.zeros(len(stretch), bool)
        if batch is None:
            batch, bad = parse(stretch, schema)
            pairs = zip(schema, batch.schema, strict=True)  # the next stretch is likely to have these types too
            schema = pa.schema(
                [new if typed.is_plain(new.type) and typed.is_plain(old.type) else old for old, new in pairs]
            )
        yield batch, bad


def widened(schema: pa.Schema, rows: pa.BinaryArray) -> pa.Schema:
    """`schema`, with the keys that these lines add, and with types that also hold their values."""
    for start in range(0, len(rows), STRETCH_ROWS):
        stretch = rows[start : start + STRETCH_ROWS]
        if len(schema) <= MAX_COLUMNS and _read_with_arrow(stretch, schema, "error") is None:
            schema = common_types.common_schema(schema, parse(stretch)[0].schema)
    return schema
