"""Protobuf's wire format, read for many messages at once.

A position is an index into one buffer, which has `PADDING` bytes after its last message. So a read that starts inside
a message may run past its end, and is checked afterwards.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.records.codecs.arrays import Bytes, Ints

PADDING = 16
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_FEW = 24  # with fewer messages than this, a step of NumPy calls costs more than a loop
_LOW_BYTES = np.array([(1 << 8 * min(size, 8)) - 1 & 0x7F7F7F7F7F7F7F7F for size in range(11)], np.uint64)


class Damage(Exception):
    """Its arguments are a position in the buffer, and what is wrong there."""


def tag(number: int, wire_type: int = DELIMITED) -> int:
    return number << 3 | wire_type


def refuse(wrong: NDArray[np.bool_], positions: Ints, cause: str) -> None:
    if wrong.any():
        raise Damage(int(positions[wrong].min()), cause)


class Fields(NamedTuple):
    """Fields of many messages. Each has its message's index, its tag and the span of its content."""

    parent: Ints
    tag: Ints
    start: Ints
    end: Ints

    def pick(self, which: NDArray[Any]) -> "Fields":
        index = np.flatnonzero(which) if which.dtype == bool else which
        return Fields(*(column.take(index) for column in self))

    def ordered(self) -> "Fields":
        return self if (self.start[1:] > self.start[:-1]).all() else self.pick(self.start.argsort(kind="stable"))


def fields(buffer: Bytes, starts: Ints, ends: Ints) -> Fields:
    """Every field of the messages at those spans: all first fields, then all second fields, and so on."""
    parent, steps = np.arange(len(starts)), []
    while True:
        if not (more := starts < ends).all():
            parent, starts, ends = parent[more], starts[more], ends[more]
        if len(parent) < _FEW:
            break
        steps.append(_step(buffer, parent, starts, ends))
        starts = steps[-1].end
    if len(parent) or not steps:
        steps.append(_finish(buffer.data, parent, starts, ends))
    return steps[0] if len(steps) == 1 else Fields(*map(np.concatenate, zip(*steps, strict=True)))


_OVERRUN = "a field runs past the end of its message"


def _step(buffer: Bytes, parent: Ints, at: Ints, ends: Ints) -> Fields:
    tags, after = buffer.take(at), at + 1
    size, start = buffer.take(after).astype(np.int64), after + 1
    wire_type = tags & 7
    longer = np.flatnonzero((size > 0x7F) & (wire_type & 1 == 0))
    size &= 0x7F
    for shift in range(7, 70, 7):
        if not len(longer):
            break
        byte = buffer.take(start[longer]).astype(np.int64)
        size[longer] |= (byte & 0x7F) << min(shift, 40)  # capped, so that a huge length cannot wrap round
        start[longer] += 1
        longer = longer[byte > 0x7F]
    end = start + size
    if (bare := wire_type != DELIMITED).any():
        end = np.select([wire_type == VARINT, wire_type == FIXED64, bare], [start, after + 8, after + 4], end)
        start = np.where(bare, after, start)
    end[longer] = len(buffer)
    refuse(end > ends, at, _OVERRUN)
    return Fields(parent, tags.astype(np.int64), start, end)


def _finish(buffer: memoryview, parents: Ints, starts: Ints, ends: Ints) -> Fields:
    """`_step` to the end, for the last few messages."""
    found = []
    for parent, at, limit in zip(parents.tolist(), starts.tolist(), ends.tolist(), strict=True):
        while at < limit:
            wire_type, start, end = buffer[at] & 7, at + 1, len(buffer)
            if wire_type in (VARINT, DELIMITED):
                size = 0
                for index, byte in enumerate(buffer[start : start + 10]):
                    size |= (byte & 0x7F) << 7 * index
                    if byte < 0x80:
                        after = start + index + 1
                        start, end = (start, after) if wire_type == VARINT else (after, after + size)
                        break
            else:
                end = start + (8 if wire_type == FIXED64 else 4)
            if end > limit:
                raise Damage(at, _OVERRUN)
            found += [parent, buffer[at], start, end]
            at = end
    return Fields(*np.array(found, np.int64).reshape(-1, 4).T)


def words(buffer: Bytes, dtype: Any) -> NDArray[Any]:
    """The number that starts at each byte, without a copy."""
    return np.ndarray(len(buffer) - np.dtype(dtype).itemsize + 1, dtype, buffer, strides=(1,))


def squeeze(groups: NDArray[Any], width: int) -> NDArray[Any]:
    """In place: words that hold 7 bits in each of their `width` low bytes become the numbers that they spell."""
    top = (1 << 8 * groups.itemsize) - 1
    for shift, upper in ((1, 0x7F007F007F007F00), (2, 0x3FFF00003FFF0000), (4, 0x0FFFFFFF00000000)):
        if width > shift:
            moved = groups & (upper & top)
            groups ^= moved
            moved >>= shift
            groups |= moved
    return groups


def varints(content: Bytes, offsets: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """The integers in runs of varints, and each run's offset among them. `positions` places the runs, for errors."""
    last = content < 0x80
    if last.all():
        return content.astype(np.int64), offsets
    filled = offsets[1:] > offsets[:-1]
    refuse(filled & ~last[offsets[1:] - 1], positions, "an integer is cut short")
    bounds = np.concatenate([[-1], np.flatnonzero(last)]) + 1
    starts, sizes = bounds[:-1], np.diff(bounds)
    width = int(sizes.max())
    if width > 10:
        run = offsets.searchsorted(starts[sizes.argmax()], "right") - 1
        raise Damage(int(positions[run]), "an integer has over 10 bytes")
    padded = np.concatenate([content, np.zeros(PADDING, np.uint8)])
    values = squeeze(words(padded, np.uint64)[starts] & _LOW_BYTES.take(sizes), width)
    for index in range(8, width):
        longer = np.flatnonzero(sizes > index)
        values[longer] |= (padded[starts[longer] + index] & 0x7F).astype(np.uint64) << 7 * index
    one_each = len(values) == len(filled) and filled.all()
    return values.view(np.int64), np.arange(len(offsets)) if one_each else bounds.searchsorted(offsets)
