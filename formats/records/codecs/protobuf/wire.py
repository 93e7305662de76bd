"""Protobuf's wire format: fields and varints.

A buffer that is read has `PADDING` bytes after its last message. So a read that starts inside a message may take a
whole word, or run a little past the message's end and be checked afterwards.
"""

import numpy as np
import pyarrow as pa
from numba.cpython.unsafe.numbers import trailing_zeros

from ctrmill.formats.core.columns.arrays import Bytes
from ctrmill.formats.core.compute.intrinsics import load8, load32, load64, store8, store64
from ctrmill.formats.core.compute.kernels import inlined

PADDING = 32
MAX_PADDED = 4  # bytes. Wider varints are hashes or negative numbers, and padding would swell their small neighbours
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5  # the low 3 bits of a tag
FIRST, SECOND = 1 << 3 | DELIMITED, 2 << 3 | DELIMITED  # the tags of fields 1 and 2, as messages or strings
NOWHERE = 1 << 40  # the end of a malformed field, which is past the end of any message

# What a feature holds. STEPS is a `SequenceExample`'s feature list, which on the wire is a list of byte strings.
NO_LIST, BYTES, STEPS, FLOAT32, FLOAT64, INT32, INT64 = range(7)
KINDS = {pa.binary(): BYTES, pa.float32(): FLOAT32, pa.float64(): FLOAT64, pa.int32(): INT32, pa.int64(): INT64}
ITEM_BYTES = np.array([0, 4, 4, 4, 8, 4, 8])  # by kind, in Arrow; a byte string has an offset

_LOW_BITS = 0x0101010101010101


@inlined
def read_varint(buffer: Bytes, at: int, max_bytes: int) -> tuple[int, int]:
    """Its value and its end."""
    value = 0
    for index in range(max_bytes):
        byte = load8(buffer, at + index)
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    return 0, NOWHERE


@inlined
def read_field(buffer: Bytes, at: int) -> tuple[int, int, int]:
    """A field's tag, and the start and end of its content. As in protobuf, a tag or a length has at most 5 bytes."""
    tag, start = read_varint(buffer, at, 5)
    if start == NOWHERE:
        return tag, start, start
    if tag & 7 == DELIMITED:
        size, start = read_varint(buffer, start, 5)
        return tag, start, start + size
    if tag & 7 == VARINT:
        return tag, start, read_varint(buffer, start, 10)[1]
    return tag, start, start + (8 if tag & 7 == FIXED64 else 4)


@inlined
def same_bytes(buffer: Bytes, first: int, second: int, size: int) -> bool:
    difference = 0
    while size >= 8:
        difference |= load64(buffer, first) ^ load64(buffer, second)
        first, second, size = first + 8, second + 8, size - 8
    return not difference | (load64(buffer, first) ^ load64(buffer, second)) & (1 << 8 * size) - 1


@inlined
def count_varints(buffer: Bytes, at: int, end: int) -> int:
    """How many varints end in `buffer[at:end]`: the bytes whose top bit is clear, counted a word at a time."""
    count = 0
    while at + 8 <= end:
        count += (~load64(buffer, at) >> 7 & _LOW_BITS) * _LOW_BITS >> 56
        at += 8
    last: int = ~load64(buffer, at) >> 7 & _LOW_BITS & (1 << 8 * (end - at)) - 1
    return count + (last * _LOW_BITS >> 56)


@inlined
def unpack_padded(buffer: Bytes, at: int, count: int, width: int, values: Bytes, to: int, step: int) -> bool:
    """Decode `count` varints as if each had `width` bytes, 4 at most, and say whether each did end there.

    No value waits for the length of the one before it, which makes this several times as fast as `unpack`.
    """
    kept, seen = (1 << 8 * width) - 1, 0
    low, high = kept & 0x007F007F, kept & 0x7F007F00
    for _ in range(count):
        word = load32(buffer, at)
        seen |= word
        word = word & low | (word & high) >> 1
        store64(values, to, word & 0x3FFF | word >> 16 << 14)
        at, to = at + width, to + step
    return not seen >> 8 * width - 1 & 1


@inlined
def unpack(buffer: Bytes, at: int, count: int, values: Bytes, to: int, step: int) -> bool:
    """Decode `count` varints into `values`, `step` bytes apart. Each store takes 8. False if one has over 10 bytes."""
    for _ in range(count):
        word = load64(buffer, at)
        ends = ~word & _LOW_BITS << 7
        if ends:
            at += (trailing_zeros(ends) >> 3) + 1
            word &= ends ^ ends - 1
            word = word & 0x007F007F007F007F | (word & 0x7F007F007F007F00) >> 1
            word = word & 0x00003FFF00003FFF | (word & 0x3FFF00003FFF0000) >> 2
            word = word & 0x000000000FFFFFFF | (word & 0x0FFFFFFF00000000) >> 4
        else:
            word, at = read_varint(buffer, at, 10)
            if at == NOWHERE:
                return False
        store64(values, to, word)
        to += step
    return True


@inlined
def varint_bytes(value: int) -> int:
    """The fewest bytes that hold `value`. A negative number takes 10."""
    width = 1
    while width < 10 and value >> 7 * width:
        width += 1
    return width


@inlined
def write_varint(buffer: Bytes, at: int, value: int, width: int) -> int:
    """Write `value` in exactly `width` bytes, and return their end."""
    for index in range(width - 1):
        store8(buffer, at + index, value >> 7 * index | 0x80)
    store8(buffer, at + width - 1, value >> 7 * (width - 1) & (1 if width == 10 else 0x7F))
    return at + width
