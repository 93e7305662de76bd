"""The first pass of decoding: check each record's structure, and note where its values are.

It finds the columns, one for each name and kind of feature, and the runs. A run is a span of a column's values in one
record: packed numbers, a single unpacked number, or one byte string. A list with no values has one empty run.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Bytes, Ints
from ctrmill.formats.core.compute.intrinsics import load8
from ctrmill.formats.core.compute.kernels import in_place_kernel, inlined
from ctrmill.formats.records.codecs.base import MAX_FEATURES
from ctrmill.formats.records.codecs.protobuf import wire
from ctrmill.formats.records.codecs.protobuf.wire import FIRST, SECOND, read_field, same_bytes

Structs = NDArray[np.void]

EXAMPLE, FEATURES, FEATURE = range(3)  # what a record is: TFRecord's message, OFRecord's map, or one step of a sequence
OK, NO_ROOM, OVERRUN, UNKNOWN, REPEATED, CUT_SHORT, TOO_LONG, TOO_MANY = range(8)
CAUSES = {
    OVERRUN: "a field runs past the end of its message, or has a malformed length",
    UNKNOWN: "it has a field that the format does not define",
    REPEATED: "a feature has two names, two values or two lists",
    CUT_SHORT: "a number is cut short",
    TOO_LONG: "an integer has over 10 bytes",
    TOO_MANY: f"there are over {MAX_FEATURES:,} feature names, the limit",
}
MAX_COLUMNS = 3 * MAX_FEATURES
SLOTS = 1 << 16  # of the hash table from a name to its columns


def _struct(kind: Any, names: str) -> np.dtype[np.void]:
    return np.dtype([(name, kind) for name in names.split()], align=True)


RUN = _struct(np.int32, "column row start end count opens")  # it `opens` its feature if it is the first run of it
COLUMN = _struct(
    np.int64,
    "name_start name_end kind "
    "namesake "  # the first column with this name, which may be this one
    "count bytes "  # of all its values
    "next "  # the column that came after it last time
    "entry header_bytes entry_bytes "  # its last entry that ended in its only run: its start, and two lengths
    # The second pass sets the rest.
    "values content "  # where its values or offsets, and its strings, are in the block
    "used content_used nulls "  # how many of each are there so far, and how many rows still lack it
    "width "  # of its varints, last time
    "row holder mark content_mark",  # where the name was last met, in which column, and what that had used till then
)
TOTALS = _struct(np.int64, "row runs columns names previous")


@inlined
def _column(buffer: Bytes, start: int, end: int, kind: int, slots: Any, columns: Any, totals: Any) -> int:
    """The index of the column with the name `buffer[start:end]` and that kind. It is added if new; -1 if too many."""
    slot = 0
    for at in range(start, end):
        slot = (slot + load8(buffer, at)) * 0x100000001B3 + (slot >> 29)
    slot = slot * 0x2545F4914F6CDD1D >> 40 & SLOTS - 1
    new: int = totals.columns
    namesake = new
    while slots[slot] >= 0:
        known = columns[slots[slot]]
        if known.name_end - known.name_start == end - start and same_bytes(
            buffer, known.name_start, start, end - start
        ):
            if known.kind == kind:
                return int(slots[slot])
            if (known.kind == wire.STEPS) == (kind == wire.STEPS):  # feature lists have a map of their own
                namesake = known.namesake
        slot = slot + 1 & SLOTS - 1
    totals.names += namesake == new
    if totals.names > MAX_FEATURES or new == len(columns):
        return -1
    column = columns[new]
    column.name_start, column.name_end, column.kind, column.namesake = start, end, kind, namesake
    column.count = column.bytes = column.next = 0
    column.entry_bytes = wire.NOWHERE
    slots[slot], totals.columns = new, new + 1
    return new


@inlined
def _add_run(buffer: Bytes, start: int, end: int, index: int, opens: bool, columns: Any, runs: Any, totals: Any) -> int:
    """Count the values of a run, and note it. A `start` of -1 makes the empty run of an empty list."""
    column, size, count = columns[index], end - start, 1
    if start < 0:
        count = 0
    elif column.kind >= wire.INT32:
        count = wire.count_varints(buffer, start, end)
        if size and load8(buffer, end - 1) >= 0x80:
            return CUT_SHORT
    elif column.kind >= wire.FLOAT32:
        shift = 2 if column.kind == wire.FLOAT32 else 3
        count = size >> shift
        if count << shift != size:
            return CUT_SHORT
    if totals.runs == len(runs):
        return NO_ROOM
    run = runs[totals.runs]
    run.column, run.row, run.start, run.end, run.count, run.opens = index, totals.row, start, end, count, opens
    column.count += count
    column.bytes += size
    totals.runs += 1
    return OK


@inlined
def _list(buffer: Bytes, start: int, end: int, index: int, columns: Any, runs: Any, totals: Any) -> int:
    """Note the runs of a list, whose values may be packed or not."""
    kind = columns[index].kind
    single = wire.VARINT if kind >= wire.INT32 else wire.FIXED64 if kind == wire.FLOAT64 else wire.FIXED32
    at, fault = start, OK
    while not fault:
        tag, first, last = read_field(buffer, at) if start < end else (FIRST, -1, -1)
        if last > end:
            return OVERRUN
        if tag != FIRST and (kind < wire.FLOAT32 or tag != 1 << 3 | single):
            return UNKNOWN
        fault = _add_run(buffer, first, last, index, at == start, columns, runs, totals)
        if last == end or start == end:
            break
        at = last
    return fault


@inlined
def _feature(buffer: Bytes, at: int, end: int, kinds: Ints) -> tuple[int, int, int, int]:
    """A fault or `OK`; the kind of a `Feature` message; and the span of its list."""
    if at == end:
        return OK, wire.NO_LIST, at, at
    tag, start, stop = read_field(buffer, at)
    if stop > end:
        return OVERRUN, 0, 0, 0
    if tag & 7 != wire.DELIMITED or not 0 < tag >> 3 < len(kinds):
        return UNKNOWN, 0, 0, 0
    return OK if stop == end else REPEATED, kinds[tag >> 3], start, stop


@inlined
def _pair(buffer: Bytes, at: int, end: int) -> tuple[int, int, int, int, int]:
    """A fault or `OK`, and the spans of a map entry's key and value. One that is left out is empty."""
    key = key_end = value = value_end = 0
    while at < end:
        tag, start, at = read_field(buffer, at)
        if at > end:
            return OVERRUN, 0, 0, 0, 0
        if tag == FIRST and not key:
            key, key_end = start, at
        elif tag == SECOND and not value:
            value, value_end = start, at
        else:
            return REPEATED if tag == FIRST or tag == SECOND else UNKNOWN, 0, 0, 0, 0  # noqa: SIM109
    return OK, key, key_end, value, value_end


@inlined
def _map(
    buffer: Bytes, at: int, end: int, steps: bool, kinds: Ints, slots: Any, columns: Any, runs: Any, totals: Any
) -> int:
    """Note the runs of a map of features, or with `steps`, of feature lists."""
    fault = OK
    while at < end and not fault:
        if totals.columns and not steps:
            # Most entries start with the same bytes as one in the record before, and then need no parsing.
            index = columns[totals.previous].next
            known = columns[index]
            if at + known.entry_bytes <= end and same_bytes(buffer, at, known.entry, known.header_bytes):
                start, at, totals.previous = at + known.header_bytes, at + known.entry_bytes, index
                fault = _add_run(buffer, start, at, index, True, columns, runs, totals)
                continue
        entry = at
        tag, start, at = read_field(buffer, at)
        if at > end or tag != FIRST:
            return OVERRUN if at > end else UNKNOWN
        fault, key, key_end, start, stop = _pair(buffer, start, at)
        kind = wire.STEPS
        if not (fault or steps):
            fault, kind, start, stop = _feature(buffer, start, stop, kinds)
        if fault:
            break
        index = _column(buffer, key, key_end, kind, slots, columns, totals)
        if index < 0:
            return TOO_MANY
        columns[totals.previous].next = totals.previous = index
        fault = _list(buffer, start, stop, index, columns, runs, totals)
        if not (fault or steps):
            run, column = runs[totals.runs - 1], columns[index]
            if run.opens and run.end == at and buffer[start] == FIRST:
                column.entry, column.header_bytes, column.entry_bytes = entry, run.start - entry, at - entry
    return fault


@in_place_kernel
def scan(
    buffer: Bytes,
    starts: Ints,
    ends: Ints,
    message: int,
    kinds: Ints,
    slots: NDArray[np.int16],
    columns: Structs,
    runs: Structs,
    all_totals: Structs,
) -> int:
    """Fill `columns`, `runs` and `all_totals[0]` from the records at those spans. Returns a fault, or `OK`.

    `kinds` has the kind of each field number of `Feature`. `slots` comes filled with -1, and the totals with 0.
    """
    totals: Any = all_totals[0]
    for row in range(len(starts)):
        at, end, totals.row, fault = starts[row], ends[row], row, OK
        if message == FEATURE:
            fault, kind, at, end = _feature(buffer, at, end, kinds)
            index = _column(buffer, 0, 0, kind, slots, columns, totals)
            fault = fault or _list(buffer, at, end, index, columns, runs, totals)
        while message != FEATURE and at < end and not fault:
            tag, start, at = read_field(buffer, at) if message == EXAMPLE else (FIRST, at, end)
            if at > end or (tag != FIRST and tag != SECOND):
                return OVERRUN if at > end else UNKNOWN
            fault = _map(buffer, start, at, tag == SECOND, kinds, slots, columns, runs, totals)
        if fault:
            return fault
    return OK
