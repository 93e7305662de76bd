"""Compiled kernels for delimited text with no quotes: they find its lines, and dictionary-encode its columns.

No value is interpreted here. Numbers too come out as distinct texts and codes, so each is parsed only once a block.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Bytes, allocate, read_only
from ctrmill.formats.core.compute.intrinsics import copy, load8, store64
from ctrmill.formats.core.compute.kernels import in_place_kernel, inlined
from ctrmill.formats.features.strings import WHOLE, Offsets, hash_at, same_bytes, table_bits, unwrap, word_at

Keys = NDArray[np.uint64]

_NEWLINE, _RETURN = 10, 13
_ONE, _ALL, _BYTE = np.uint64(1), np.uint64(2**64 - 1), np.uint64(255)
_SPREAD = np.uint64(0x9E3779B97F4A7C15)

# A cell is first reduced to a 64-bit key. No cell holds a line end, so those two bytes can mark the kind of key.
# A cell of up to 8 bytes is its own key, filled up with newlines. A longer one's is a return, its size and its start.
_FILLS = np.array([0x0A0A0A0A0A0A0A0A >> 8 * size << 8 * size for size in range(9)], np.uint64)
_SIZE_SHIFT, _START_SHIFT, _MAX_SIZE = 8, 32, (1 << 24) - 1


@intrinsic  # type: ignore[untyped-decorator]
def _compare_64(_: Any, buffer: Any, at: Any, byte: Any) -> Any:
    """A bit for each of the 64 bytes from `at` that equals `byte`, by the processor's vector instructions."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, vector = context.make_array(buffer)(context, builder, arguments[0]), ir.VectorType(ir.IntType(8), 64)
        if context.enable_boundscheck:
            for index in (arguments[1], builder.add(arguments[1], ir.IntType(64)(63))):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
        loaded = builder.load(builder.bitcast(builder.gep(array.data, [arguments[1]]), vector.as_pointer()), align=1)
        first = builder.insert_element(vector(ir.Undefined), arguments[2], ir.IntType(32)(0))
        repeated = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 64)(None))
        return builder.bitcast(builder.icmp_unsigned("==", loaded, repeated), ir.IntType(64))

    return types.uint64(buffer, types.int64, types.uint8), emit


@inlined
def _places_of(byte: int, content: Bytes, at: int, end: int) -> np.uint64:
    """A bit for each place where `byte` stands, among the 64 from `at` and before `end`."""
    size = min(end - at, 64)
    if at + 64 <= len(content):
        return np.uint64(_compare_64(content, at, np.uint8(byte)) & _ALL >> np.uint64(64 - size))
    bits = np.uint64(0)
    for place in range(size):
        bits |= np.uint64(load8(content, at + place) == byte) << np.uint64(place)
    return bits


def contains(text: Bytes, byte: bytes) -> bool:
    return _find_all(ord(byte), read_only(text), np.empty(0, np.int32)) > 0


def line_ends(text: Bytes) -> Offsets:
    """The offset after each newline."""
    text, ends = read_only(text), np.empty(len(text) // 64, np.int32)
    count = _find_all(_NEWLINE, text, ends)
    if count > len(ends):
        _find_all(_NEWLINE, text, ends := np.empty(count, np.int32))
    return ends[:count]


@in_place_kernel
def _find_all(byte: int, content: Bytes, ends: Offsets) -> int:
    """Counts the places of `byte`, and stores the offset after each for as long as `ends` has room."""
    count = 0
    for at in range(0, len(content), 64):
        bits = _places_of(byte, content, at, len(content))
        while bits:
            if count < len(ends):
                ends[count] = at + np.int64(trailing_zeros(bits)) + 1
            count, bits = count + 1, bits & bits - _ONE
    return count


def columns(rows: pa.BinaryArray, separator: str, width: int, wanted: Sequence[int]) -> list[pa.DictionaryArray]:
    """The `wanted` columns of UTF-8 lines, each with its values in the order of their first rows.

    Raises `ArrowInvalid`, as Arrow's reader does, unless each row has `width` cells and no carriage return inside.
    """
    offsets, content = unwrap(rows)
    if len(rows) * (width - 1) > len(content):  # before memory is taken for cells that cannot be there
        raise pa.ArrowInvalid("a row is short")
    targets = np.full(width, len(wanted))  # the keys of the other columns go to one spare row
    targets[list(wanted)] = range(len(wanted))
    keys = allocate((len(wanted) + 1, len(rows) // 16 * 16 + 24), np.uint64)  # an odd number of cache lines apart
    if not _find_keys(offsets, content, ord(separator), targets, keys):
        raise pa.ArrowInvalid("a row is malformed")
    bits, result = table_bits(2 * len(rows)), []
    slots, distinct = np.full(1 << bits, -1, np.int32), np.empty(len(rows), np.uint64)
    used = np.empty(len(rows), np.int32)
    for column in keys[:-1]:
        codes = allocate(len(rows), np.int32)
        count, size = _encode(column, content, slots, np.uint64(64 - bits), used, distinct, codes)
        bounds, texts = np.empty(count + 1, np.int32), np.empty(size + 8, np.uint8)
        _write_values(distinct, content, bounds, texts)
        values = pa.StringArray.from_buffers(count, pa.py_buffer(bounds), pa.py_buffer(texts[:size]))
        result.append(pa.DictionaryArray.from_arrays(codes, values, safe=False))
    return result


@inlined
def _key(content: Bytes, start: int, size: int) -> np.uint64:
    if size <= 8:
        return np.uint64(word_at(content, start, size) | _FILLS[np.uint64(size)])
    return np.uint64(start << _START_SHIFT | size << _SIZE_SHIFT | _RETURN)


@inlined
def _start(key: np.uint64) -> Any:
    """Where a long cell is in the text."""
    return np.int64(key) >> _START_SHIFT


@inlined
def _is_long(key: np.uint64) -> bool:
    return bool(key & _BYTE == np.uint64(_RETURN))


@inlined
def _size(key: np.uint64) -> Any:
    if _is_long(key):
        return np.int64(key) >> _SIZE_SHIFT & _MAX_SIZE
    return 8 - np.int64(leading_zeros(key ^ _FILLS[0])) // 8


@in_place_kernel
def _find_keys(offsets: Offsets, content: Bytes, separator: int, targets: NDArray[np.int64], keys: Keys) -> bool:
    """Sets `keys[targets[column], row]` for each cell. False if a row is malformed."""
    last = len(targets) - 1
    for row in range(len(offsets) - 1):
        start, end, column = offsets[row] + 0, offsets[row + 1] + 0, 0  # adding makes them 64 bits wide
        while end > start and load8(content, end - 1) in (_NEWLINE, _RETURN):
            end -= 1
        if end - start > _MAX_SIZE:
            return False
        for at in range(start, end, 64):
            if _places_of(_RETURN, content, at, end):
                return False
            bits = _places_of(separator, content, at, end)
            while bits:
                if column == last:
                    return False
                stop: Any = at + np.int64(trailing_zeros(bits))
                keys[np.uint64(targets[np.uint64(column)]), row] = _key(content, start, stop - start)
                start, column, bits = stop + 1, column + 1, bits & bits - _ONE
        if column != last:
            return False
        keys[targets[last], row] = _key(content, start, end - start)
    return True


@in_place_kernel
def _encode(
    keys: Keys, content: Bytes, slots: Offsets, shift: np.uint64, used: Offsets, distinct: Keys, codes: Offsets
) -> tuple[int, int]:
    """Fills `distinct` and `codes` for one column, and gives the number and total size of its distinct values.

    `slots` is an empty hash table, and is left so. `used` is room to note which of its slots were taken.
    """
    count, total, wrap = 0, 0, np.uint64(len(slots) - 1)
    for row in range(len(codes)):
        key = keys[row]
        if _is_long(key):
            start, size = _start(key), _size(key)
            slot = hash_at(content, start, size, 0, WHOLE) >> shift
            while slots[slot] >= 0:
                other = distinct[slots[slot]]
                if np.uint32(other) == np.uint32(key) and same_bytes(content, start, content, _start(other), size):
                    break
                slot = (slot + _ONE) & wrap
        else:
            slot = (key ^ key >> np.uint64(29)) * _SPREAD >> shift
            while slots[slot] >= 0 and distinct[np.uint32(slots[slot])] != key:
                slot = (slot + _ONE) & wrap
        if slots[slot] < 0:
            slots[slot], used[count], distinct[count] = count, slot, key
            count, total = count + 1, total + _size(key)
        codes[row] = slots[slot]
    for index in range(count):
        slots[used[index]] = -1
    return count, total


@in_place_kernel
def _write_values(distinct: Keys, content: Bytes, bounds: Offsets, texts: Bytes) -> None:
    """Writes the values of keys as a column of strings. `texts` has 8 bytes to spare."""
    at = bounds[0] = 0
    for index in range(len(bounds) - 1):
        key = distinct[index]
        if _is_long(key):
            copy(texts, at, content, _start(key), _size(key))
        else:
            store64(texts, at, np.int64(key))
        at += _size(key)
        bounds[index + 1] = at
