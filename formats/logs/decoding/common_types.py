"""Gives one type to a column whose type differs between files, or between the rows of JSON Lines."""

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.features import cells, times
from ctrmill.formats.logs.decoding import typed

MAX_MEMBERS = 1000  # an object with more keys holds data in them, and not names. It is read as text


def common_type(first: pa.DataType, second: pa.DataType, as_text: bool = False) -> pa.DataType:
    """The type that holds both: the wider number, a struct with the members of both, or else text.

    Integers beside floats give floats, and single values beside a list or a struct give that. With `as_text`, which
    rounds and drops nothing, both give text.
    """
    pair, kinds = (first, second), pa.types
    if first == second or pa.null() in pair:
        return second if first == pa.null() else first
    if all(map(kinds.is_struct, pair)):
        members = common_schema(pa.schema(list(first)), pa.schema(list(second)), as_text)
        return pa.struct(members) if len(members) <= MAX_MEMBERS else pa.string()
    if (all if as_text else any)(map(arrays.is_list, pair)):
        return pa.list_(common_type(arrays.item_type(first), arrays.item_type(second), as_text))
    if all(map(kinds.is_integer, pair)) or all(map(kinds.is_floating, pair)):
        return max(pair, key=lambda kind: kind.bit_width)
    if all(map(kinds.is_timestamp, pair)):
        return pa.timestamp("us", "UTC" if first.tz or second.tz else None)
    if not as_text and all(kinds.is_integer(kind) or kinds.is_floating(kind) for kind in pair):
        return pa.float64()
    return pa.string() if as_text else next(filter(kinds.is_struct, pair), pa.string())


def common_schema(first: pa.Schema, second: pa.Schema, as_text: bool = False) -> pa.Schema:
    """The columns of both, in the order of their first appearance, each in its `common_type`."""
    kinds: dict[str, pa.DataType] = {}
    for each in (*first, *second):
        kinds[each.name] = common_type(kinds.get(each.name, pa.null()), each.type, as_text)
    return pa.schema(kinds)


def conformed(column: cells.Column, kind: pa.DataType, zone: str = "UTC") -> pa.Array:
    """Cast a column to a `common_type`, or raise one of Arrow's errors.

    Text is trimmed, and an empty cell or \\N is null, so a CSV file and its Parquet copy give the same. A member that a
    struct lacks is null. Timestamps that state no zone are in `zone`.
    """
    column = cells.unchunked(column)
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if pa.types.is_dictionary(column.type):
        return conformed(column.dictionary, kind, zone).take(column.indices)
    if kind == pa.string():
        text = cells.trimmed(cells.flat_text(typed.as_utf8(column)[0]))
        return pc.if_else(pc.is_in(text, pa.array(["", cells.HIVE_NULL])), None, text)
    if pa.types.is_struct(kind) and pa.types.is_struct(column.type):
        own = dict(zip(column.type.names, column.flatten(), strict=True))
        members = [conformed(own.get(each.name, pa.nulls(len(column))), each.type, zone) for each in kind]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=column.is_null())
    if arrays.is_list(kind):
        items, offsets = arrays.split_lists(column)
        return arrays.join_lists(conformed(items, kind.value_type, zone), offsets, arrays.absent_rows(column))
    if pa.types.is_timestamp(kind) and kind.tz and not column.type.tz:
        instants = times.TimeFormat(zone=zone).parse(column)
        return pa.array(instants, kind, mask=instants <= times.UNREADABLE)
    return column.cast(options=pc.CastOptions(kind, allow_time_truncate=True))
