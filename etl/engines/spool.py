"""On one machine, blocks and fragments go from task to task through files, and Spark moves only their addresses.

Spark still schedules, retries, shuffles and sorts. But the JVM copies whatever passes through it many times, which
takes as long as all the work in Python. Each attempt at a task writes a file of its own, so retries cannot clash.
"""

import os
import secrets
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ctrmill.etl.engines import exchange
from ctrmill.formats.core import files
from ctrmill.formats.records.codecs.arrays import offsets_of

ROOM = "Scratch files take 1.5 times the unpacked logs: make room, or point TMPDIR at a larger disk"

_ADDRESS = np.dtype([("file", "<u8"), ("start", "<i8"), ("length", "<i8")])
_BATCH_BYTES = 8 << 20


def _bulk(batch: pa.RecordBatch) -> list[int]:
    """The columns that a `Wire` fills with bytes."""
    return [index for index, name in enumerate(batch.schema.names) if name.startswith(("records", "ragged"))]


def deposit(folder: str, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The batches, with an address in place of each cell of bytes."""
    name = secrets.randbits(64)
    with files.writing(folder, ROOM), open(os.path.join(folder, str(name)), "xb") as file:
        for batch in batches:
            for index in _bulk(batch):
                offsets, content = exchange.unwrap(batch[index])
                addresses = np.empty(len(batch), _ADDRESS)
                addresses["file"], addresses["length"] = name, np.diff(offsets)
                addresses["start"] = offsets[:-1].astype(np.int64) + file.tell()
                file.write(content.data)
                cells = exchange.binary(np.arange(len(batch) + 1) * _ADDRESS.itemsize, addresses.view(np.uint8))
                batch = batch.set_column(index, batch.schema.names[index], cells)
            file.flush()
            yield batch


def withdraw(folder: str, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """What `deposit` was given, in batches of bounded size."""
    for batch in batches:
        addresses = {index: exchange.unwrap(batch[index])[1].view(_ADDRESS) for index in _bulk(batch)}
        sizes = sum((each["length"] for each in addresses.values()), np.zeros(len(batch), np.int64))
        starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // _BATCH_BYTES, prepend=-1))
        for start, stop in zip(starts, [*starts[1:], len(batch)], strict=False):
            rows = batch[start:stop]
            for index, each in addresses.items():
                rows = rows.set_column(index, rows.schema.names[index], _read(folder, each[start:stop]))
            yield rows


def _read(folder: str, addresses: np.ndarray) -> pa.BinaryArray:
    offsets = offsets_of(addresses["length"])
    content = np.empty(offsets[-1], np.uint8).data
    names, shifts = addresses["file"], addresses["start"] - offsets[:-1]
    firsts = np.flatnonzero(np.append(True, (names[1:] != names[:-1]) | (shifts[1:] != shifts[:-1])))
    bounds = [*offsets[firsts].tolist(), len(content)]  # neighbours in a file are read as one
    for (name, start, _), (low, high) in zip(addresses[firsts].tolist(), pairwise(bounds), strict=True):
        with open(os.path.join(folder, str(name)), "rb") as file:
            file.seek(start)
            if file.readinto(content[low:high]) != high - low:
                raise OSError(f"{file.name} was cut short while the job ran. Run it again.")
    return exchange.binary(offsets, content)
