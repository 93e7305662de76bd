"""Maps of features, as TFRecord and OFRecord hold them, to Arrow: a column of lists for each name and kind.

Records that differ from the first only in their numbers are read as one strided array. Any others are parsed one level
of the message at a time, across all records.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctrmill.formats.records.codecs import arrays, wire
from ctrmill.formats.records.codecs.arrays import Bytes, Ints
from ctrmill.formats.records.codecs.wire import Damage, Fields, refuse, tag

MAX_FEATURES = 10_000

Kinds = Mapping[int, pa.DataType]  # by their field number in `Feature`
Entries = Callable[[Bytes, Ints, Ints], Fields]  # finds the map's entries in the records at those spans

UNKNOWN = "it has a field that the format does not define"
_UNPACKED = {pa.float32(): wire.FIXED32, pa.float64(): wire.FIXED64, pa.int32(): wire.VARINT, pa.int64(): wire.VARINT}


@dataclass(frozen=True)
class _Feature:
    name: str
    kind: pa.DataType  # null where a feature is named but holds no list
    rows: Ints  # the records that have it
    items: Fields  # its byte strings, or its runs of numbers; `parent` is the record


def decode(buffer: Bytes, starts: Ints, ends: Ints, entries: Entries, kinds: Kinds) -> pa.RecordBatch:
    rows, sizes = len(starts), ends - starts
    if rows > 1 and (sizes == sizes[0]).all():
        features = list(_features(buffer, entries(buffer, starts[:1], ends[:1]), kinds))
        columns = _strided(buffer, starts, int(sizes[0]), features)
        if columns is not None:
            return arrays.batch_of(columns, [feature.name for feature in features], rows)
    features = list(_features(buffer, entries(buffer, starts, ends), kinds))
    columns = [_column(buffer, feature, rows) for feature in features]
    return arrays.batch_of(columns, [feature.name for feature in features], rows)


def _gather(buffer: Bytes, spans: Fields) -> pa.Array:
    """The bytes of spans that are in order. With the gaps they form an Arrow array, whose every other item we take."""
    offsets = np.column_stack([spans.start, spans.end]).ravel() if len(spans.start) else np.zeros(1, np.int64)
    return arrays.join_bytes(buffer, offsets).take(np.arange(0, len(offsets) - 1, 2))


def _one_each(found: Fields, owners: Fields, cause: str) -> Fields:
    """Each owner's one field, or an empty one with tag 0."""
    index = np.arange(len(owners.start))
    if np.array_equal(found.parent, index):
        return found
    refuse(np.bincount(found.parent, minlength=len(index)) > 1, owners.start, cause)
    whole = Fields(index, np.zeros_like(index), owners.end.copy(), owners.end.copy())
    for column, values in zip(whole[1:], found[1:], strict=True):
        column[found.parent] = values
    return whole


def _names(buffer: Bytes, keys: Fields) -> tuple[list[str], Ints]:
    coded = _gather(buffer, keys).dictionary_encode()
    codes = coded.indices.to_numpy().astype(np.int64)
    refuse(codes >= MAX_FEATURES, keys.start, f"there are over {MAX_FEATURES:,} feature names, the limit")
    names: list[str] = []
    try:
        names.extend(name.decode() for name in coded.dictionary.to_pylist())
    except UnicodeDecodeError:
        raise Damage(int(keys.start[codes == len(names)][0]), "a feature's name is not UTF-8") from None
    return names, codes


def _features(buffer: Bytes, entries: Fields, kinds: Kinds) -> Iterator[_Feature]:
    entries = entries.ordered()
    refuse(entries.tag != tag(1), entries.start, UNKNOWN)
    pairs = wire.fields(buffer, entries.start, entries.end)
    is_key, is_value = pairs.tag == tag(1), pairs.tag == tag(2)
    refuse(~(is_key | is_value), pairs.start, UNKNOWN)
    names, codes = _names(buffer, _one_each(pairs.pick(is_key), entries, "a feature has two names"))
    values = _one_each(pairs.pick(is_value), entries, "a feature has two values")
    lists = wire.fields(buffer, values.start, values.end)
    refuse(~np.isin(np.arange(256), [tag(number) for number in kinds])[lists.tag], lists.start, UNKNOWN)
    lists = _one_each(lists, entries, "a feature has two lists")
    items = wire.fields(buffer, lists.start, lists.end).ordered()

    # Entries and items are sorted by name, and stay in order within one. NumPy sorts 16-bit keys in linear time.
    entry_order, item_order = (keys.astype(np.uint16).argsort(kind="stable") for keys in (codes, codes[items.parent]))
    entry_bounds = arrays.offsets_of(np.bincount(codes))
    item_bounds = arrays.offsets_of(np.bincount(codes[items.parent], minlength=len(names)))
    for code, name in enumerate(names):
        own = entry_order[entry_bounds[code] : entry_bounds[code + 1]]
        named = items.pick(item_order[item_bounds[code] : item_bounds[code + 1]])
        rows, numbers = entries.parent[own], lists.tag[own] >> 3
        last = np.append(rows[1:] != rows[:-1], True)  # of a name given twice in a record, protobuf keeps the last
        for number in np.flatnonzero(np.bincount(numbers[last])).tolist():
            kept = last & (numbers == number)
            held = named if kept.all() else named.pick(np.isin(named.parent, own[kept]))
            kind = kinds.get(number, pa.null())
            refuse(
                (held.tag != tag(1)) & (held.tag != tag(1, _UNPACKED.get(kind, wire.DELIMITED))), held.start, UNKNOWN
            )
            yield _Feature(name, kind, rows[kept], held._replace(parent=entries.parent[held.parent]))


def _column(buffer: Bytes, feature: _Feature, rows: int) -> pa.Array:
    kind, items = feature.kind, feature.items
    if kind == pa.null():
        return pa.nulls(rows)
    values = _gather(buffer, items)
    offsets = arrays.offsets_of(np.bincount(items.parent, minlength=rows))
    if kind != pa.binary():
        content, runs = arrays.split_bytes(values)
        if pa.types.is_integer(kind):
            values, runs = wire.varints(content, runs, items.start)
        else:
            refuse(np.diff(runs) & (kind.byte_width - 1) != 0, items.start, "a float is cut short")
            values, runs = content.view(f"<f{kind.byte_width}"), runs // kind.byte_width
        values, offsets = pa.array(values), runs[offsets]
    absent = None if len(feature.rows) == rows else np.bincount(feature.rows, minlength=rows) == 0
    return arrays.join_lists(values.cast(kind, safe=False), offsets, absent)  # protobuf, too, cuts an int32 to size


def _strided(buffer: Bytes, starts: Ints, size: int, features: list[_Feature]) -> list[pa.Array] | None:
    """The columns, if all records are laid out like the first, whose `features` these are."""
    rows, origin, stride = len(starts), int(starts[0]), int(starts[1] - starts[0])
    fixed = np.zeros(stride, np.uint8)  # the bits that all records must share
    fixed[:size] = 0xFF
    runs = []
    for feature in features:
        if feature.kind not in _UNPACKED or len(feature.items.start) != 1:
            return None
        start, end = int(feature.items.start[0]), int(feature.items.end[0])
        if pa.types.is_integer(feature.kind):
            last = np.flatnonzero(buffer[start:end] < 0x80)
            width = int(last[0]) + 1 if len(last) else 1
            if width > 8 or not np.array_equal(last, np.arange(width - 1, end - start, width)):
                return None
        else:
            width = feature.kind.byte_width
        if (end - start) % width:
            return None
        fixed[start - origin : end - origin] = 0x80 if pa.types.is_integer(feature.kind) else 0
        runs.append((feature.kind, start, (end - start) // width, width))
    records = buffer[origin : origin + rows * stride].reshape(rows, stride)
    if ((np.bitwise_or.reduce(records) ^ np.bitwise_and.reduce(records)) & fixed).any():
        return None
    columns = []
    for kind, start, count, width in runs:
        if pa.types.is_integer(kind):
            groups = np.ndarray((rows, count), "<u4" if width <= 4 else "<u8", buffer, start, (stride, width)).copy()
            groups &= int.from_bytes(b"\x7f" * width)
            matrix = wire.squeeze(groups, width).astype(f"<i{kind.byte_width}")
        else:
            matrix = np.ndarray((rows, count * width), np.uint8, buffer, start, (stride, 1)).copy().view(f"<f{width}")
        columns.append(arrays.matrix_lists(matrix))
    return columns
