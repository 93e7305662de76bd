"""Encodes Arrow batches as protobuf records. Each field is sized first, and then written for all rows at once.

Varints, lengths included, are padded to the widest in their column of the batch, which protobuf allows. So rows of one
shape have the same headers, and decode fast. A version's digests depend on these bytes: they must never change.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.arrays import Bytes, Ints, allocate
from ctrmill.formats.core.compute.intrinsics import copy, load32, load64, store8, store32
from ctrmill.formats.core.compute.kernels import in_place_kernel, inlined
from ctrmill.formats.records.codecs.protobuf import wire

_NOTHING = np.zeros(1, np.int64)


def _width(largest: int) -> int:
    return 10 if largest < 0 else max(1, -(-largest.bit_length() // 7))


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


@dataclass(frozen=True)
class _Values:
    """A column of lists, as the kernels take it."""

    kind: int
    content: Bytes  # the numbers' or the strings' bytes
    offsets: Ints  # [rows + 1], of each row's values
    strings: Ints  # of each string in `content`
    width: int  # of a number, or of a string's length. 0: each integer has its own

    @staticmethod
    def of(values: pa.Array, offsets: Ints) -> "_Values":
        kind, strings = wire.KINDS.get(values.type, wire.BYTES), _NOTHING
        if kind == wire.BYTES:
            content, strings = arrays.split_bytes(values)
            width = _width(int(np.diff(strings).max(initial=0)))
        else:
            numbers, width = values.to_numpy(), values.type.byte_width
            content = numbers.view(np.uint8)
            if kind >= wire.INT32:
                width = _width(int(np.bitwise_or.reduce(numbers)))
                width = width if width <= wire.MAX_PADDED else 0
        return _Values(kind, arrays.read_only(content), offsets, strings, width)

    def sizes(self) -> Ints:
        sizes: Ints = np.diff(self.offsets)
        if self.kind == wire.BYTES:
            return sizes * (1 + self.width) + np.diff(self.strings[self.offsets])
        if not self.width:
            _measure_integers(self.content, self.kind, self.offsets, sizes)
        return sizes * (self.width or 1)


class FieldWriter:
    """One protobuf field for all rows of a batch: a header of tags, lengths and a name, then values or inner fields."""

    def __init__(self, rows: int, values: _Values | None = None, inner: tuple["FieldWriter", ...] = ()) -> None:
        self._values, self._inner = values, inner
        self._body: Ints = values.sizes() if values else sum((each.sizes() for each in inner), np.zeros(rows, np.int64))
        self._largest = int(self._body.max(initial=0))
        self._header = b""  # that of the largest row
        self._lengths: list[tuple[int, int]] = []  # each one's width, and the bytes of the header after it
        self._absent = np.zeros(rows, np.bool_)

    def as_field(self, number: int) -> "FieldWriter":
        """Wrap the content so far in a protobuf field of that number."""
        length = _varint(self._largest + len(self._header))
        self._lengths.append((len(length), len(self._header)))
        self._header = bytes([number << 3 | wire.DELIMITED]) + length + self._header
        return self

    def as_entry(self, name: str, absent: NDArray[np.bool_] | None) -> "FieldWriter":
        """Wrap the content so far in a map's entry under `name`. The `absent` rows get no entry."""
        self.as_field(2)
        self._header = bytes([wire.FIRST]) + _varint(len(name.encode())) + name.encode() + self._header
        return self.as_field(1).without(absent)

    def without(self, absent: NDArray[np.bool_] | None) -> "FieldWriter":
        self._absent = self._absent if absent is None else np.require(absent, requirements="W")
        return self

    def sizes(self) -> Ints:
        sizes = self._body + len(self._header)
        return np.where(self._absent, 0, sizes) if self._absent.any() else sizes

    def write(self, out: Bytes, cursors: Ints) -> None:
        """Write each row's bytes at its cursor, and move the cursor past them."""
        header, lengths = np.frombuffer(self._header, np.uint8), np.array(self._lengths, np.int64).reshape(-1, 2)
        _write_headers(out, cursors, self._body, self._absent, header, lengths, self._largest)
        if values := self._values:
            _write_values(out, cursors, values.kind, values.content, values.offsets, values.strings, values.width)
        for field in self._inner:
            field.write(out, cursors)

    def join(self, before: int = 0, after: int = 0) -> tuple[Bytes, Ints]:
        """Write all rows end to end, with so many spare bytes around each. Returns the bytes, and bounds [rows + 1]."""
        bounds = arrays.offsets_of(self.sizes() + (before + after))
        out = allocate(int(bounds[-1]), np.uint8)
        self.write(out, bounds[:-1] + before)
        return out, bounds


def _feature(column: pa.Array, numbers: Mapping[pa.DataType, int]) -> FieldWriter:
    """Encode each row as a `Feature`, or a list of lists as a `FeatureList`, in which a null step has no kind."""
    values, offsets = arrays.split_lists(column)
    if arrays.is_list(values.type):
        steps = arrays.join_bytes(*_feature(values, numbers).without(arrays.absent_rows(values)).join())
        return FieldWriter(len(column), _Values.of(steps, offsets))
    field = FieldWriter(len(column), _Values.of(values, offsets))
    if pa.types.is_primitive(values.type):
        field.as_field(1)  # packed
    return field.as_field(numbers[values.type])


def feature_map(batch: pa.RecordBatch, items: Mapping[int, pa.DataType]) -> FieldWriter:
    """Encode each row as a map from names to features, without its nulls. `items` types each field of `Feature`."""
    numbers = {item: number for number, item in items.items()}
    numbers[pa.string()] = numbers[pa.binary()]
    columns = zip(batch.schema.names, batch.columns, strict=True)
    entries = (_feature(column, numbers).as_entry(name, arrays.absent_rows(column)) for name, column in columns)
    return FieldWriter(len(batch), inner=tuple(entries))


@in_place_kernel
def _write_headers(
    out: Bytes, cursors: Ints, bodies: Ints, absent: NDArray[np.bool_], header: Bytes, lengths: Ints, largest: int
) -> None:
    for row in range(len(cursors)):
        if absent[row]:
            continue
        copy(out, cursors[row], header, 0, len(header))
        cursors[row] += len(header)
        if bodies[row] != largest:
            for index in range(len(lengths)):
                width, after = lengths[index, 0], lengths[index, 1]
                wire.write_varint(out, cursors[row] - after - width, bodies[row] + after, width)


@inlined
def _integer(content: Bytes, kind: int, index: int) -> int:
    return int(load64(content, 8 * index) if kind == wire.INT64 else load32(content, 4 * index) << 32 >> 32)


@in_place_kernel
def _measure_integers(content: Bytes, kind: int, offsets: Ints, sizes: Ints) -> None:
    for row in range(len(sizes)):
        size = 0
        for index in range(offsets[row], offsets[row + 1]):
            size += wire.varint_bytes(_integer(content, kind, index))
        sizes[row] = size


@inlined
def _write_integers(out: Bytes, at: int, content: Bytes, kind: int, first: int, last: int, width: int) -> int:
    if width:
        # A word at a time, for as long as the bytes beyond a value still belong to this list.
        more, step = 0x808080 >> 8 * (wire.MAX_PADDED - width), wire.ITEM_BYTES[kind]
        stop = last - (3 if width == 1 else 1)
        while first < stop:
            word = load32(content, step * first)
            word = word & 0x3FFF | word >> 14 << 16
            store32(out, at, word + (word & 0x3F803F80) | more)
            first, at = first + 1, at + width
    for index in range(first, last):
        value = _integer(content, kind, index)
        at = wire.write_varint(out, at, value, width or wire.varint_bytes(value))
    return at


@in_place_kernel
def _write_values(
    out: Bytes, cursors: Ints, kind: int, content: Bytes, offsets: Ints, strings: Ints, width: int
) -> None:
    for row in range(len(cursors)):
        at, first, last = cursors[row], offsets[row], offsets[row + 1]
        if kind >= wire.INT32:
            at = _write_integers(out, at, content, kind, first, last, width)
        elif kind >= wire.FLOAT32:
            copy(out, at, content, first * width, (last - first) * width)
            at += (last - first) * width
        else:
            for index in range(first, last):
                size = strings[index + 1] - strings[index]
                store8(out, at, wire.FIRST)
                at = wire.write_varint(out, at + 1, size, width)
                copy(out, at, content, strings[index], size)
                at += size
        cursors[row] = at
