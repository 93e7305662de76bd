"""Chooses the type in which a column is read and written: one that Spark and pandas can both open."""

from collections.abc import Sequence
from functools import partial, reduce

import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.logs.decoding.common_types import common_type

_WIDER = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.large_binary(): pa.binary(),
}


def nearest(kind: pa.DataType, keep_null: bool = False) -> pa.DataType:
    """The nearest type that Spark has. That is text for the others, such as an unsigned integer of 64 bits."""
    kind = _WIDER.get(kind, kind)
    if keep_null and kind == pa.null():
        return kind
    if pa.types.is_dictionary(kind):
        return nearest(kind.value_type)
    if arrays.is_list(kind):
        return pa.list_(nearest(kind.value_type, keep_null))
    if pa.types.is_struct(kind):
        return pa.struct([(each.name, nearest(each.type, keep_null)) for each in kind])
    if pa.types.is_map(kind):
        return pa.map_(nearest(kind.key_type), nearest(kind.item_type))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if pa.types.is_duration(kind):
        return pa.duration("us")
    if pa.types.is_fixed_size_binary(kind):
        return pa.binary()
    if pa.types.is_decimal(kind) and kind.precision <= 38:
        return pa.decimal128(kind.precision, kind.scale)
    same = pa.types.is_signed_integer(kind) or pa.types.is_floating(kind)
    return kind if same or kind in (pa.bool_(), pa.binary(), pa.date32()) else pa.string()


def common(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """One type for a column that has these in different files. A file where it is always null has no say."""
    return nearest(reduce(partial(common_type, as_text=True), (nearest(kind, keep_null=True) for kind in kinds)))
