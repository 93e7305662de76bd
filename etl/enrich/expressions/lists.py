"""The functions of arrays, and the lookups in maps and structs."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich.expressions.casts import BIGINT, INT, TEXT, each_item, only
from ctrmill.etl.enrich.expressions.logic import equal
from ctrmill.etl.enrich.expressions.values import Function, Value, common_type, merged
from ctrmill.formats.core.columns.arrays import Ints, absent_rows, is_list, join_lists, ranges, split_lists
from ctrmill.formats.core.errors import UsageError


def whole_numbers(value: Value) -> Ints:
    """An argument that gives positions or lengths, with 0 for null."""
    return np.asarray(value.to(INT).fill_null(0), np.int64)


def _offsets(value: Value) -> Ints:
    if not is_list(value.array.type):
        raise UsageError(f"an array is needed, and not {value.array.type}. `split` makes one of text.")
    return split_lists(value.array)[1]


def _owners(value: Value) -> Ints:
    """The row of each item."""
    return np.repeat(np.arange(len(value.array)), np.diff(_offsets(value)))


def array(first: Value, *others: Value) -> Value:
    rows, width = len(first.array), 1 + len(others)
    order = np.arange(rows * width).reshape(width, rows).T.ravel()
    return merged(
        [first, *others], lambda *arrays: join_lists(pa.concat_arrays(arrays).take(order), np.arange(rows + 1) * width)
    )


def item(value: Value, index: Value, first: int) -> Value:
    """The item at an index that counts from `first`, or null. If that is 1, a negative index counts from the end."""
    offsets, at = _offsets(value), whole_numbers(index)
    counts = np.diff(offsets)
    at = np.where((at < 0) & (first == 1), at + counts, at - first)
    absent = (at < 0) | (at >= counts) | np.asarray(index.to(INT).is_null())
    return value.moved(lambda lists: lists.flatten().take(pa.array(offsets[:-1] + at, mask=absent)))


def _slice(value: Value, start: Value, length: Value) -> Value:
    offsets, at = _offsets(value), whole_numbers(start)
    counts = np.diff(offsets)
    at = np.where(at < 0, at + counts, at - 1)
    places, bounds = ranges(offsets[:-1] + at, np.minimum(whole_numbers(length), counts - at).clip(0) * (at >= 0))
    absent = np.any([each.is_null() for each in (value.array, start.to(INT), length.to(INT))], axis=0)
    return value.moved(lambda lists: join_lists(lists.flatten().take(places), bounds, absent))


def _matches(value: Value, wanted: Value) -> tuple[Ints, pa.Array, pa.Array]:
    """Each item's row, whether it equals that row's `wanted`, and which rows have both arguments."""
    owners = _owners(value)
    same = equal(value.moved(pc.list_flatten), wanted.moved(lambda array: array.take(owners)))
    return owners, same, pc.and_(value.array.is_valid(), wanted.to(common_type([value, wanted], True)).is_valid())


def _contains(value: Value, wanted: Value) -> pa.Array:
    owners, same, given = _matches(value, wanted)
    found, unknown = np.zeros((2, len(given)), bool)
    found[owners[np.asarray(same.fill_null(False))]] = True
    unknown[owners[np.asarray(same.is_null())]] = True
    return only(given, pa.array(found, mask=unknown & ~found))


def _position(value: Value, wanted: Value) -> pa.Array:
    owners, same, given = _matches(value, wanted)
    hits, found = np.flatnonzero(same.fill_null(False)), np.zeros(len(given), np.int64)
    rows, first = np.unique(owners[hits], return_index=True)
    found[rows] = hits[first] - _offsets(value)[rows] + 1
    return only(given, pa.array(found, BIGINT))


def _extreme(largest: bool, value: Value) -> Value:
    owners, items = _owners(value), value.to(common_type([value], True, True)).flatten()
    known = pa.table({"row": owners, "item": items}).drop_null().sort_by([("row", "ascending"), ("item", "ascending")])
    bounds = np.searchsorted(known["row"].to_numpy(), np.arange(len(value.array) + 1))
    places = pa.array(bounds[1:] - 1 if largest else bounds[:-1], mask=np.diff(bounds) == 0)
    return value.giving(known["item"].combine_chunks().take(places), value.places)


def _kept(value: Value, places: Ints) -> Value:
    """The lists with only the items at these places, which ascend."""
    offsets = np.searchsorted(places, _offsets(value))
    return value.moved(lambda lists: join_lists(lists.flatten().take(places), offsets, absent_rows(lists)))


def _distinct(value: Value) -> Value:
    owners = _owners(value)
    codes = np.asarray(value.array.flatten().dictionary_encode("encode").indices)
    return _kept(value, np.sort(np.unique(owners * len(codes) + codes, return_index=True)[1]))


def compact(value: Value) -> Value:
    return _kept(value, np.flatnonzero(pc.list_flatten(value.array).is_valid()))


def join(value: Value, separator: Value) -> pa.Array:
    return pc.binary_join(compact(value).to(TEXT), separator.to(TEXT))


def _size(value: Value) -> pa.Array:
    lists = value.array
    return pc.list_value_length(lists.cast(pa.list_(lists.type.field(0))) if pa.types.is_map(lists.type) else lists)


def member(array: pa.Array, name: str) -> pa.Array:
    """A member of structs, or of the structs in lists, or a map's value for this key."""
    if is_list(array.type):
        return each_item(lambda items: member(items, name), array)
    if pa.types.is_map(array.type):
        return pc.map_lookup(array, pa.scalar(name).cast(array.type.key_type), "first")
    names = [field.name for field in array.type] if pa.types.is_struct(array.type) else []
    alike = [each for each in names if each == name] or [each for each in names if each.lower() == name.lower()]
    if len(alike) != 1:
        raise UsageError(f"there is no member '{name}' in {array.type!s:.200}.")
    return pc.struct_field(array, [names.index(alike[0])])


FUNCTIONS: dict[str, Function] = {
    "array": array,
    **dict.fromkeys(("[]", "get"), lambda value, index: item(value, index, 0)),
    **dict.fromkeys(("element_at", "try_element_at"), lambda value, index: item(value, index, 1)),
    **dict.fromkeys(("size", "cardinality"), lambda value: _size(value).fill_null(-1)),
    "array_size": _size,
    "slice": _slice,
    "array_contains": _contains,
    "array_position": _position,
    "array_min": partial(_extreme, False),
    "array_max": partial(_extreme, True),
    "array_distinct": _distinct,
    "array_compact": compact,
    "array_join": join,
}
