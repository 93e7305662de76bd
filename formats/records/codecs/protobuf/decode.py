"""Decodes protobuf records to Arrow: a column of lists for each name and kind of feature, null where it is absent.

`scan` finds the values and counts them. `_fill` then copies them into one block of memory, which the columns share.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.arrays import Bytes, Ints, allocate
from ctrmill.formats.core.compute.intrinsics import copy, store32
from ctrmill.formats.core.compute.kernels import in_place_kernel, inlined
from ctrmill.formats.records.codecs.protobuf import scan, uniform, wire

_TYPES = {kind: item for item, kind in wire.KINDS.items()} | {wire.STEPS: pa.binary()}
_ALIGNMENT = 64


class BadRecord(Exception):
    """A record that cannot be decoded. With a `fix`, it is valid but has no form in Arrow."""

    def __init__(self, row: int, cause: str, fix: str | None = None) -> None:
        self.row, self.cause, self.fix = row, cause, fix


def decode(buffer: Bytes, starts: Ints, ends: Ints, message: int, items: Mapping[int, pa.DataType]) -> pa.RecordBatch:
    """Decode the records at those spans of a padded buffer, or raise `BadRecord`. `items` types `Feature`."""
    rows = len(starts)
    columns, block, offsets = _extract(buffer, starts, ends, message, items)
    valid = np.zeros((len(columns), (rows + 7) // 8), np.uint8)
    names, decoded, memory = [], [], pa.py_buffer(block)
    found = columns[["name_start", "name_end", "kind", "values", "content", "nulls"]].tolist()
    for index, (start, end, kind, values, content, nulls) in enumerate(found):
        try:
            name = buffer[start:end].tobytes().decode()
        except UnicodeDecodeError:
            raise BadRecord(int(ends.searchsorted(start)), "a feature's name is not UTF-8") from None
        if nulls:
            _close_gaps(offsets[index], valid[index])
        if nulls == rows:  # later features of the same name replaced all of them
            continue
        column = pa.nulls(rows)
        if kind != wire.NO_LIST:
            buffers = [None, memory[values:], *([memory[content:]] if kind <= wire.STEPS else [])]
            flat = pa.Array.from_buffers(_TYPES[kind], int(offsets[index, -1]), buffers)
            buffers = [pa.py_buffer(valid[index]) if nulls else None, pa.py_buffer(offsets[index])]
            column = pa.Array.from_buffers(pa.list_(flat.type), rows, buffers, nulls, children=[flat])
        names.append(name)
        decoded.append(_decode_steps(name, column, block[content:], items) if kind == wire.STEPS else column)
    return arrays.batch_of(decoded, names, rows)


def _extract(
    buffer: Bytes, starts: Ints, ends: Ints, message: int, items: Mapping[int, pa.DataType]
) -> tuple[scan.Structs, Bytes, NDArray[np.int32]]:
    """Scan and copy the records. Returns the columns, the block with their values, and offsets [columns, rows + 1]."""
    rows, alike = len(starts), False
    if rows > 1 and ends[0] - starts[0] == ends[-1] - starts[-1]:
        columns, runs = _scan(buffer, starts[:1], ends[:1], message, items)
        mask = np.zeros(ends[0] - starts[0] + 8, np.uint8)
        alike = uniform.matches(buffer, starts, ends, runs, columns, mask, np.empty(wire.PADDING, np.uint8))
        columns["count"] *= rows
    if not alike:
        columns, runs = _scan(buffer, starts, ends, message, items)
    block = allocate(_lay_out(columns), np.uint8)
    offsets = allocate(len(columns) * (rows + 1), np.int32).reshape(len(columns), rows + 1)
    if alike:
        uniform.fill(buffer, starts, runs, columns, block, offsets)
    elif (row := _fill(buffer, runs, columns, block, offsets)) >= 0:
        raise BadRecord(row, scan.CAUSES[scan.TOO_LONG])
    return columns, block, offsets


def _scan(
    buffer: Bytes, starts: Ints, ends: Ints, message: int, items: Mapping[int, pa.DataType]
) -> tuple[scan.Structs, scan.Structs]:
    kinds = np.array([wire.NO_LIST, *(wire.KINDS[items[number]] for number in sorted(items))])
    room = 16 + int(ends[-1] - starts[0]) // 16 if len(starts) else 0
    while True:
        columns, runs = allocate(min(room, scan.MAX_COLUMNS) + 1, scan.COLUMN), allocate(room, scan.RUN)
        slots, totals = np.frombuffer(bytearray(b"\xff" * 2 * scan.SLOTS), np.int16), np.zeros(1, scan.TOTALS)
        fault = scan.scan(buffer, starts, ends, message, kinds, slots, columns, runs, totals)
        if fault == scan.OK:
            return columns[: totals["columns"][0]], runs[: totals["runs"][0]]
        if fault != scan.NO_ROOM:
            raise BadRecord(int(totals["row"][0]), scan.CAUSES[fault])
        room *= 4


def _lay_out(columns: scan.Structs) -> int:
    """Place each column's values, or offsets, and its strings in the block. Returns the block's size."""
    values = (columns["count"] + 2) * wire.ITEM_BYTES[columns["kind"]]  # with room for a first offset or a wide store
    content = np.where(columns["kind"] <= wire.STEPS, columns["bytes"], 0)
    places = arrays.offsets_of(-(-np.concatenate([values, content]) // _ALIGNMENT) * _ALIGNMENT)
    columns["values"], columns["content"] = places[:-1].reshape(2, -1)
    return int(places[-1]) + wire.PADDING


def _decode_steps(name: str, lists: pa.ListArray, content: Bytes, items: Mapping[int, pa.DataType]) -> pa.Array:
    """Decode a feature list, whose steps are still `Feature` messages in `content`, to a list of lists."""
    bounds = arrays.string_offsets(lists.values).astype(np.int64)
    offsets = np.frombuffer(lists.buffers()[1], np.int32).astype(np.int64)
    try:
        typed = [
            each for each in decode(content, bounds[:-1], bounds[1:], scan.FEATURE, items) if each.type != pa.null()
        ]
        if len(typed) > 1:
            cause = f"the steps of the feature list '{name}' are of different kinds"
            raise BadRecord(typed[1].is_valid().index(True).as_py(), cause, "Write them all as one kind")
    except BadRecord as bad:
        raise BadRecord(int(offsets.searchsorted(bad.row, "right")) - 1, bad.cause, bad.fix) from None
    steps = typed[0] if typed else pa.nulls(len(bounds) - 1, pa.list_(pa.null()))
    return arrays.join_lists(steps, offsets, arrays.absent_rows(lists))


@inlined
def _copy_run(buffer: Bytes, run: Any, column: Any, block: Bytes) -> bool:
    """Append a run's values to its column. False if an integer is too long."""
    start, size, count, step = run.start, run.end - run.start, run.count, wire.ITEM_BYTES[column.kind]
    to = column.values + column.used * step
    column.used += count
    if column.kind >= wire.INT32:
        if size != count * column.width and size <= wire.MAX_PADDED * count:
            column.width = np.uint32(size) // np.uint32(count)
        if size == count * column.width and wire.unpack_padded(buffer, start, count, column.width, block, to, step):
            return True
        return wire.unpack(buffer, start, count, block, to, step)
    if column.kind >= wire.FLOAT32:
        copy(block, to, buffer, start, size)
    else:
        copy(block, column.content + column.content_used, buffer, start, size)
        column.content_used += size
        store32(block, to + step, column.content_used)
    return True


@in_place_kernel
def _fill(buffer: Bytes, runs: Any, columns: Any, block: Bytes, offsets: NDArray[np.int32]) -> int:
    """Copy all runs into `block`, and set `offsets[column, row + 1]` to where each row ends, or to -1 if it is null.

    Returns -1, or a row that cannot be read.
    """
    rows = offsets.shape[1] - 1
    for index in range(len(columns)):
        column = columns[index]
        column.used, column.content_used, column.width, column.row, column.nulls = 0, 0, 1, -1, rows
        store32(block, column.values, 0)
        for row in range(rows + 1):
            offsets[index, row] = -1 if row else 0
    for at in range(len(runs)):
        run = runs[at]
        column = columns[run.column]
        if run.opens:
            name = columns[column.namesake]
            if name.row == run.row:  # of a name that a record gives twice, protobuf keeps the last
                earlier = columns[name.holder]
                earlier.used, earlier.content_used = name.mark, name.content_mark
                earlier.nulls += 1
                offsets[name.holder, run.row + 1] = -1
            name.row, name.holder, name.mark, name.content_mark = run.row, run.column, column.used, column.content_used
            column.nulls -= 1
        if run.count and not _copy_run(buffer, run, column, block):
            return int(run.row)
        offsets[run.column, run.row + 1] = column.used
    return -1


@in_place_kernel
def _close_gaps(offsets: NDArray[np.int32], valid: Bytes) -> None:
    """Turn the -1s of `_fill` into Arrow's form: an empty list, and a clear bit in `valid`."""
    for row in range(len(offsets) - 1):
        if offsets[row + 1] < 0:
            offsets[row + 1] = offsets[row]
        else:
            valid[row >> 3] |= 1 << (row & 7)
