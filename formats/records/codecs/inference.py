"""Infers the narrowest schema that holds all the records or files of a conversion."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.records.codecs import columns
from ctrmill.formats.records.codecs.base import MAX_FEATURES

_TEXT, _BYTES = (pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())


def observe(batch: pa.RecordBatch) -> pa.Schema:
    """The types of decoded lists: single values where every list has one, and strings where all bytes are UTF-8."""
    return pa.schema(zip(batch.schema.names, map(_narrowest, batch.columns), strict=True))


def _narrowest(column: pa.Array) -> pa.DataType:
    if not arrays.is_list(column.type):
        return column.type
    if arrays.is_sequence(column.type):  # it stays one, so that it is written back as a feature list
        return pa.list_(pa.list_(_item(column.flatten())))
    item = _item(column)
    return item if pc.all(pc.equal(column.value_lengths(), 1), min_count=0).as_py() else pa.list_(item)


def _item(lists: pa.Array) -> pa.DataType:
    if lists.type.value_type == pa.binary():
        with suppress(pa.ArrowInvalid):
            return lists.flatten().cast(pa.string()).type
    return lists.type.value_type


def _common(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """The narrowest type that holds both, or None if there is none."""
    if first == second or pa.null() in (first, second):
        return second if first == pa.null() else first
    if arrays.is_sequence(first) and arrays.is_sequence(second):
        item = _common(first.value_type.value_type, second.value_type.value_type)
        return None if item is None else pa.list_(pa.list_(item))
    items = [arrays.item_type(first), arrays.item_type(second)]
    families = (pa.types.is_integer, pa.types.is_floating, (_TEXT + _BYTES).__contains__, items[0].equals)
    if any(all(map(family, items)) for family in families):
        item = pa.unify_schemas([pa.schema({"": each}) for each in items], promote_options="permissive").types[0]
    elif all(map(pa.types.is_struct, items)):
        item = pa.struct(merge(pa.schema(list(items[0])), pa.schema(list(items[1])), "A struct"))
    elif pa.null() in items:
        item = _common(*items)
    elif any(map(pa.types.is_integer, items)) and any(map(pa.types.is_floating, items)):
        item = next(filter(pa.types.is_floating, items))  # the cast later refuses an integer that this would round
    else:
        return None
    return pa.list_(item) if arrays.is_list(first) or arrays.is_list(second) else item


def merge(known: pa.Schema, seen: pa.Schema, source: str) -> pa.Schema:
    """The schema that holds both, with columns in the order in which they were first met."""
    if known.equals(seen):
        return known
    kinds: dict[str, pa.DataType] = {}
    both = pa.schema([*known, *seen])
    for name, kind in zip(columns.column_names(both, both), both.types, strict=True):
        common = _common(kinds.setdefault(name, kind), kind)
        if common is None:
            mixed = f"{columns.type_name(kinds[name])} in some rows and {columns.type_name(kind)} in others"
            raise DataError(f"{source}: '{name}' is {mixed}. Give a schema with the type that it should have.")
        kinds[name] = common
    if len(kinds) > MAX_FEATURES:
        raise DataError(
            f"{source}: there are over {MAX_FEATURES:,} feature names, the limit. Give a schema with fewer."
        )
    return pa.schema(kinds)
