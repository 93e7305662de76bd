"""Decodes quickly the records that differ only in their numbers, as those of a version's parts mostly do.

Only the first record is scanned. The others are compared with it, which is several times as fast.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Bytes, Ints
from ctrmill.formats.core.compute.intrinsics import copy, load64, store8, unpack_four
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.records.codecs.protobuf import wire


@in_place_kernel
def matches(buffer: Bytes, starts: Ints, ends: Ints, runs: Any, columns: Any, mask: Bytes, scratch: Bytes) -> bool:
    """Whether the first record has one run of floats or padded integers for each name, and all others are like it.

    `mask` gets the bits that records must share, and comes with zeros to the end of the first record's last word.
    """
    first, size = starts[0], ends[0] - starts[0]
    for at in range(size):
        store8(mask, at, 0xFF)
    for index in range(len(runs)):
        run = runs[index]
        column = columns[run.column]
        if run.column != index or column.namesake != index or column.kind < wire.FLOAT32 or not run.count:
            return False
        column.width = (run.end - run.start) // run.count
        if column.kind >= wire.INT32 and not (
            column.width <= wire.MAX_PADDED
            and column.width * run.count == run.end - run.start
            and wire.unpack_padded(buffer, run.start, run.count, column.width, scratch, 0, 0)
        ):
            return False
        for at in range(run.start - first, run.end - first):
            store8(mask, at, 0x80 if column.kind >= wire.INT32 else 0)
    for row in range(1, len(starts)):
        start, difference = starts[row], 0
        if ends[row] - start != size:
            return False
        for word in range((size + 7) >> 3):
            at = word << 3
            difference |= (load64(buffer, start + at) ^ load64(buffer, first + at)) & load64(mask, at)
        if difference:
            return False
    return True


@in_place_kernel
def fill(buffer: Bytes, starts: Ints, runs: Any, columns: Any, block: Bytes, offsets: NDArray[np.int32]) -> None:
    """Copy the values of records that `matches` into `block`, and set `offsets[column, row]` to where each starts."""
    for index in range(len(runs)):
        run, column = runs[index], columns[index]
        count, width, step = run.count, column.width, wire.ITEM_BYTES[column.kind]
        shift, to, integers = run.start - starts[0], column.values, column.kind >= wire.INT32
        for row in range(len(starts)):
            if integers and step == 8 and count >= 4:
                at = starts[row] + shift
                for four in range((count + 3) >> 2):
                    first = min(4 * four, count - 4)
                    unpack_four(buffer, at + first * width, width, block, to + 8 * first)
            elif integers:
                wire.unpack_padded(buffer, starts[row] + shift, count, width, block, to, step)
            else:
                copy(block, to, buffer, starts[row] + shift, count * step)
            to += count * step
        for row in range(len(starts) + 1):
            offsets[index, row] = row * count
        column.nulls = 0
