"""Compiled kernels on columns of strings: hashing, comparing and looking up.

A column is passed as Arrow lays it out: `offsets` [N + 1] into `content`, the bytes of all its values end to end.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Bytes, read_only
from ctrmill.formats.core.compute.intrinsics import load8, load64
from ctrmill.formats.core.compute.kernels import in_place_kernel, inlined

Offsets = NDArray[np.int32]

WHOLE = 1 << 31  # as `hash_at`'s limit: every byte counts

_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)


def unwrap(column: pa.Array) -> tuple[Offsets, Bytes]:
    """The offsets of a column of strings or bytes, from 0, and the bytes that they point into."""
    if column.type not in (pa.string(), pa.binary()):  # Spark may be set to send 64-bit offsets
        column = column.cast(pa.binary())
    _, offsets, content = column.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    first = int(bounds[0])
    text = np.frombuffer(content or b"", np.uint8)[first : bounds[-1]]
    return read_only(bounds - first if first else bounds), read_only(text)


@inlined
def word_at(content: Bytes, at: int, size: int) -> np.uint64:
    """Up to 8 bytes as a little-endian number."""
    if at + 8 <= len(content):
        return np.uint64(np.uint64(load64(content, at)) & _MASKS[np.uint64(size)])
    word = np.uint64(0)
    for place in range(size):
        word |= np.uint64(load8(content, at + place)) << np.uint64(8 * place)
    return word


@inlined
def same_bytes(left: Bytes, left_at: int, right: Bytes, right_at: int, size: int) -> bool:
    """Whether two ranges of `size` bytes are equal. Unlike `wire.same_bytes`, it needs no padding after them."""
    for at in range(0, size, 8):
        step = min(size - at, 8)
        if word_at(left, left_at + at, step) != word_at(right, right_at + at, step):
            return False
    return True


@inlined
def hash_at(content: Bytes, start: int, size: int, seed: int, limit: int) -> np.uint64:
    """Hash a value's size and its first `limit` bytes, with a `seed` of 16 bits. Use the high bits of the result.

    Stored counts are laid out by it, so it can never change.
    """
    state = np.uint64(size << 16 | seed) * _GOLDEN
    for at in range(0, max(min(size, limit), 1), 8):
        state ^= word_at(content, start + at, min(size - at, 8))
        state = (state ^ state >> np.uint64(31)) * _FIRST
        state = (state ^ state >> np.uint64(31)) * _SECOND
    return state


def table_bits(entries: int) -> int:
    """The size, as a power of two, of a hash table that this many entries fill to two thirds at most."""
    return (entries * 3 // 2).bit_length() or 1


class StringIndex:
    """A hash table from distinct strings to numbers. Threads may share it."""

    def __init__(self, values: pa.Array, numbers: NDArray[np.int64]) -> None:
        self._known, self._numbers = unwrap(values), np.append(numbers, -1)
        self._shift = np.uint64(64 - table_bits(2 * len(values)))  # sparse, as most values looked for are absent
        self._slots = np.full(1 << table_bits(2 * len(values)), -1, np.int32)
        self._places(values, insert=True)

    def find(self, values: pa.Array) -> NDArray[np.int64]:
        """Each value's number, or −1 if it has none."""
        return self._numbers.take(self._places(values, insert=False))

    def _places(self, values: pa.Array, insert: bool) -> NDArray[np.int64]:
        places = np.empty(len(values), np.int64)
        _probe(self._slots, self._shift, *self._known, *unwrap(values), insert, places)
        return places


@in_place_kernel
def _probe(
    slots: NDArray[np.int32],
    shift: np.uint64,
    known_offsets: Offsets,
    known: Bytes,
    offsets: Offsets,
    content: Bytes,
    insert: bool,
    places: NDArray[np.int64],
) -> None:
    """Finds each value's place among the known ones, or −1. To `insert`, pass the known ones as the values too."""
    for index in range(len(places)):
        start, size = offsets[index], offsets[index + 1] - offsets[index]
        slot = np.int64(hash_at(content, start, size, 0, WHOLE) >> shift)
        while slots[slot] >= 0:
            place = slots[slot]
            at = known_offsets[place]
            if known_offsets[place + 1] - at == size and same_bytes(known, at, content, start, size):
                break
            slot = (slot + 1) & (len(slots) - 1)
        places[index] = slots[slot]
        if insert and slots[slot] < 0:
            slots[slot] = index
